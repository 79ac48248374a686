// The one form that every sequence option takes in a kernel.
//
// A sequence is a list of real tokens in the order that the recurrence visits them. Padding and `reverse` show only in
// which token stands at which position, so a kernel never reads padding and needs no second code path for either.
#pragma once

#include <climits>
#include <cstdint>

#include "common/device.h"

namespace jax_ssm {

class Call;
struct Buffer;

// Values of Sequence::read and Sequence::write that name no row of the state.
constexpr int kNoRow = -1;       // start from zero, or store nothing
constexpr int kMissingRow = -2;  // a slot past the pool: start from NaN

struct Sequence {
  int length;        // of real tokens
  int read, write;   // rows of the state
  int first, step;   // position i holds token first + i * step ...
  const int* order;  // ... or, given this, token first + order[i] / 2

  // The token at a position below `length`, as an index into the flattened (b, t) axes.
  __device__ int token(int position) const { return first + (order ? order[position] >> 1 : position * step); }

  // Whether the state is cleared just before a position below `length`. Never true of position 0.
  __device__ bool fresh(int position) const { return order && (order[position] & 1); }

  // The same tokens, for a kernel that never asks fresh(). Unless padding lies between them, they need no `order`.
  __device__ Sequence without_resets() const {
    if (!order || length == 0) return *this;
    const int from = token(0), to = token(length - 1), direction = to < from ? -1 : 1;
    return (to - from) * direction == length - 1 ? Sequence{length, read, write, from, direction, nullptr} : *this;
  }

  // The starting state of an element when `read` names no row.
  __device__ float blank() const { return read == kMissingRow ? __builtin_nanf("") : 0.f; }
};

// How much a decoding kernel is told at compile time. At batch 1 each instruction before its first load counts.
enum class Steps {
  kAny,
  kOne,    // t = 1, and no offsets
  kPlain,  // and every row is a real token, which reads and writes its own row of the state
};

// The arrays are null when absent. No value in `lengths`, `offsets` or the slots can lead out of bounds.
struct Sequences {
  int rows, tokens, per_row;  // b, t, and s (1 without offsets); b * t and b * s are below 2^30
  int state_rows;             // m
  bool reads, writes;         // whether a state comes in, and whether one goes out
  bool reverse;
  const int* lengths;     // [b]
  const int* offsets;     // [b, s + 1], non-decreasing
  const int* order;       // [b, t], each row's real tokens and then its padding, as 2 * token + fresh
  const bool* reset;      // [b, s]
  const int* read;        // [b, s]
  const int* write;       // [b, s]
  const int* write_each;  // [b, t], in place of `write`

  __host__ __device__ int count() const { return rows * per_row; }
  __host__ __device__ bool has_padding() const { return lengths || offsets; }

  Steps steps() const {
    if (tokens != 1 || offsets) return Steps::kAny;
    return reads && writes && !(lengths || reset || read || write || write_each) ? Steps::kPlain : Steps::kOne;
  }

  // A copy in which what follows from `kSteps` is constant.
  template <Steps kSteps>
  __device__ Sequences known() const {
    if (kSteps == Steps::kPlain) return {rows, 1, 1, INT_MAX, true, true};
    Sequences copy = *this;
    if (kSteps == Steps::kOne) copy.tokens = 1, copy.reverse = false, copy.offsets = copy.order = nullptr;
    return copy;
  }

  // Sequence `index` is the one at index % s in row index / s.
  __device__ Sequence at(int index) const {
#ifdef __CUDA_ARCH__
    __builtin_assume(index >= 0 && index < 1 << 30);
#endif
    const int row = offsets ? index / per_row : index;
    const int begin = offsets ? clip(offsets[index + row]) : 0;
    const int end = offsets ? clip(offsets[index + row + 1]) : lengths ? clip(lengths[row]) : tokens;
    const bool backwards = reverse && !order;
    const int source = read ? read[index] : index;
    const bool zero = !reads || source < 0 || (reset && reset[index]);
    const int start = source < state_rows ? source : kMissingRow;
    return {.length = end > begin ? end - begin : 0,
            .read = zero ? kNoRow : start,
            .write = write_each ? kNoRow : writable(write ? write[index] : index),
            .first = row * tokens + (backwards ? end - 1 : begin),
            .step = backwards ? -1 : 1,
            .order = order ? order + row * tokens : nullptr};
  }

  // The row that takes the state after a real token, or kNoRow.
  __device__ int write_after(int token) const { return write_each ? writable(write_each[token]) : kNoRow; }

  // As `place` runs over [0, t), this lists each padding token of `row` once, and gives -1 otherwise.
  __device__ int padding(int row, int place) const {
    const int* bounds = offsets ? offsets + row * (per_row + 1) : nullptr;
    const int begin = bounds ? bounds[0] : 0;
    const int end = bounds ? bounds[per_row] : lengths ? lengths[row] : tokens;
    if (place >= begin && place < end) return -1;
    return row * tokens + (order ? order[row * tokens + place] >> 1 : place);
  }

  // Cuts every sequence into chunks of `size` positions, and numbers them so that none is shared: sequence `index`
  // owns the numbers from first_chunk(index) on, and each row has chunks_per_row() numbers, some of them unused.
  __host__ __device__ int chunks_per_row(int size) const { return (tokens + size - 1) / size + per_row - 1; }

  __device__ int first_chunk(int index, int size) const {
    if (!offsets) return index * chunks_per_row(size);
    const int row = index / per_row, begin = clip(offsets[index + row]);
    return row * chunks_per_row(size) + (begin < tokens ? begin : tokens - 1) / size + index % per_row;
  }

  // The sequence that owns a chunk's number. The number is unused if it lies before or after that sequence's chunks.
  __device__ int owner(int chunk, int size) const {
    int low = chunk / chunks_per_row(size) * per_row, high = low + per_row - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_chunk(middle, size) <= chunk) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

 private:
  __device__ int clip(int position) const { return position < 0 ? 0 : position > tokens ? tokens : position; }
  __device__ int writable(int slot) const { return writes && slot >= 0 && slot < state_rows ? slot : kNoRow; }
};

// Reads the sequence options of a call whose operand "x" starts with the axes (b, t). The state comes in as the operand
// "state", and goes out as the result "state" or, in a backward pass, its gradient as "d_state". In a backward pass
// `write` is each sequence's own row, and `read` says whether the initial state gets a gradient.
Sequences sequences_of(const Call& call);

// Zeroes the padding tokens of an array that starts with the axes (b, t). Launches nothing if there can be none.
void clear_padding(const Sequences& sequences, const Buffer& array, const Device& device);

}  // namespace jax_ssm
