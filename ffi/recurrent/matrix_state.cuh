// A head's (p, n) state in registers, and its update by one token, for the kernels that go token by token.
#pragma once

#include <bit>
#include <climits>

#include "common/any_vector.cuh"
#include "common/call.h"
#include "common/element.cuh"
#include "common/index.h"
#include "common/math.cuh"
#include "common/ptx/prefetch.cuh"
#include "common/sequences.h"

namespace jax_ssm {

// A thread holds this much of a (p, n) state. A thread group of neighbouring lanes holds whole rows.
constexpr int kStateRows = 4, kStateColumns = 8;

// The base-2 logarithm of the lanes in a thread group. It has at least one for each of its rows.
inline int thread_group_bits(int n) {
  return std::bit_width<unsigned>(std::max(ceil_div(n, kStateColumns), kStateRows) - 1);
}

__device__ __forceinline__ int thread_group_lane(int thread_group_bits) {
  return threadIdx.x & ((1 << thread_group_bits) - 1);
}

// The sum over those lanes of the thread group that are a multiple of `kStride` away. The whole warp must call it.
template <int kStride>
__device__ __forceinline__ float thread_group_total(float value, int thread_group_bits) {
#pragma unroll
  for (int step = kStride; step < 32; step *= 2) {
    const float other = __shfl_xor_sync(~0u, value, step);
    if (step < 1 << thread_group_bits) value += other;
  }
  return value;
}

// A thread's columns of `kRows` rows of `n` elements of type `T`, in aligned pieces of `kPiece` that the thread group's
// lanes take in turn. `T` is void for any type and any alignment. Only the first `rows` rows exist, and the rest are
// blank; unless `T` is void, that is all of them or none.
template <typename T, int kPiece, int kRows = 1>
struct Columns {
  static constexpr bool kAny = std::is_void_v<T>;
  static constexpr int kPieces = kStateColumns / kPiece;
  using Piece = Vector<std::conditional_t<kAny, float, T>, kPiece>;
  Piece pieces[kRows][kPieces];

  __device__ __forceinline__ void load(const Floats& array, int64_t first, int rows, int n, int thread_group_bits,
                                       float blank = 0.f) {
    const float blanks[] = {blank, blank, blank, blank, blank, blank, blank, blank};
#pragma unroll
    for (int i = 0; i < kRows * kPieces; ++i) pieces[i / kPieces][i % kPieces] = Piece::from(blanks);
    for_each(rows, n, thread_group_bits, [&](int r, int i, uint32_t column) {
      if constexpr (kAny) {
        pieces[r][i] = {array[first + r * n + column]};
      } else {
        pieces[r][i] = Piece::load(static_cast<const T*>(array.data) + first + column + flat(r, n, 0));
      }
    });
  }

  // Starts to bring into L2 what `load` would read, unless that is single elements.
  __device__ __forceinline__ static void prefetch(const Floats& array, int64_t first, int rows, int n,
                                                  int thread_group_bits) {
    if constexpr (!kAny) {
      for_each(rows, n, thread_group_bits, [&](int r, int, uint32_t column) {
        ptx::prefetch(static_cast<const T*>(array.data) + first + column + flat(r, n, 0));
      });
    }
  }

  __device__ __forceinline__ void to(float* values) const {
#pragma unroll
    for (int i = 0; i < kRows * kPieces; ++i) pieces[i / kPieces][i % kPieces].to(values + i * kPiece);
  }

  __device__ __forceinline__ static void store(const Floats& array, int64_t first, int rows, int n,
                                               int thread_group_bits, const float* values) {
    for_each(rows, n, thread_group_bits, [&](int r, int i, uint32_t column) {
      const float* piece = values + r * kStateColumns + i * kPiece;
      if constexpr (kAny) {
        array.store(first + r * n + column, *piece);
      } else {
        // Without the intrinsic, the compiler splits some of these stores in four.
        const Piece packed = Piece::from(piece);
        T* target = static_cast<T*>(array.data) + first + column + flat(r, n, 0);
        __stwb(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4&>(packed));
      }
    });
  }

 private:
  template <typename F>
  __device__ __forceinline__ static void for_each(int rows, int n, int thread_group_bits, F f) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = ((i << thread_group_bits) + thread_group_lane(thread_group_bits)) * kPiece;
      if (column >= n || rows <= 0) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (!kAny || r < rows) f(r, i, column);
      }
    }
  }
};

struct StateParams {
  Sequences sequences;
  int heads, p, groups, n;
  int thread_group_bits;
  Divisor by_heads, by_heads_of_group;
  Floats x, y;            // [token, head, p]
  Floats initial, final;  // [m, head, p, n], the same memory if both are present

  // An empty sequence that stays in its row neither reads nor writes.
  __device__ __forceinline__ static Sequence sequence(const Sequences& sequences, int index) {
    Sequence sequence = sequences.at(index);
    if (sequence.length == 0 && sequence.read == sequence.write) sequence.read = sequence.write = kNoRow;
    return sequence;
  }

  // Of an element of x or y.
  __device__ __forceinline__ int64_t place(int token, int head, int row) const {
    return flat(token, heads * p, head * p + row);
  }

  // Zeroes one element of `y` in each padding token of a sequence. With `offsets`, padding belongs to no sequence.
  __device__ __forceinline__ void clear_padding(const Sequences& sequences, int index, const Sequence& sequence,
                                                int head, int row) const {
    if (!sequences.lengths) return;
#pragma unroll 1
    for (int position = sequence.length; position < sequences.tokens; ++position) {
      y.store(place(sequences.padding(index, position), head, row), 0.f);
    }
  }
};

// `B` is any operand of the shape [b, t, group, n].
inline StateParams state_params_of(const Call& call, const Buffer& B) {
  const Buffer x = call.operand("x");
  // Offsets within one sequence's state, or within its convolution's window of up to 7 tokens, are 32-bit.
  if (int64_t{x.dim(2)} * (x.dim(3) + 14) * (B.dim(3) + 7) > INT_MAX) {
    throw std::length_error("one sequence's state has about 2^31 elements or more; split the heads");
  }
  return {.sequences = sequences_of(call),
          .heads = x.dim(2),
          .p = x.dim(3),
          .groups = B.dim(2),
          .n = B.dim(3),
          .thread_group_bits = thread_group_bits(B.dim(3)),
          .by_heads = x.dim(2),
          .by_heads_of_group = x.dim(2) / B.dim(2),
          .x = x.floats(),
          .y = call.result("y").floats(),
          .initial = call.operand("state").floats(),
          .final = call.result("state").floats()};
}

// A thread's part of a head's state, which memory holds as `S` (void as in Columns).
template <typename S>
class StatePart {
 public:
  static constexpr int kPiece = std::is_void_v<S> ? 1 : std::is_same_v<S, float> ? 4 : 8;
  using Stored = Columns<S, kPiece, kStateRows>;

  // The block's thread groups hold the rows from `first_row` on.
  __device__ __forceinline__ StatePart(const StateParams& params, int head, int first_row)
      : params_(params), head_(head), row_(first_row + (threadIdx.x >> params.thread_group_bits) * kStateRows) {}

  // The row whose input this thread gives to `advance`, and whose output it gets. It may lie past `p`.
  __device__ __forceinline__ int own_row() const { return row_ + threadIdx.x % kStateRows; }

  // Whether this is the one thread that writes that output.
  __device__ __forceinline__ bool writes_output() const {
    return own_row() < params_.p && thread_group_lane(params_.thread_group_bits) < kStateRows;
  }

  __device__ __forceinline__ void prefetch(const Sequence& sequence) const {
    Stored::prefetch(params_.initial, offset(sequence.read), rows(sequence.read), params_.n, params_.thread_group_bits);
  }

  // Starts the loads, which `start` waits for.
  __device__ __forceinline__ Stored fetch(const Sequence& sequence) const {
    Stored stored;
    stored.load(params_.initial, offset(sequence.read), rows(sequence.read), params_.n, params_.thread_group_bits,
                sequence.blank());
    return stored;
  }

  // The same from `head`, which points to the head's state or to a copy of it.
  __device__ __forceinline__ Stored fetch(const Sequence& sequence, S* head) const {
    Stored stored;
    stored.load({head}, row_ * params_.n, rows(sequence.read), params_.n, params_.thread_group_bits, sequence.blank());
    return stored;
  }

  __device__ __forceinline__ void start(const Stored& stored) { stored.to(values_); }

  // Stores nothing if `slot` is kNoRow.
  __device__ __forceinline__ void store(int slot) const {
    Stored::store(params_.final, offset(slot), rows(slot), params_.n, params_.thread_group_bits, values_);
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (float& element : values_) element = 0.f;
  }

  // S = decay * S + input (x) B. `B` is zero past `n`. The whole warp must call it.
  __device__ __forceinline__ void update(float decay, float input, const float* B) {
#pragma unroll
    for (int r = 0; r < kStateRows; ++r) {
      const float row_input = __shfl_sync(~0u, input, r, kStateRows);
#pragma unroll
      for (int c = 0; c < kStateColumns; ++c) {
        float& element = values_[r * kStateColumns + c];
        element = fmaf(row_input, B[c], decay * element);
      }
    }
  }

  // S += inputs (x) B, given the inputs of all the thread's rows.
  __device__ __forceinline__ void add_outer(const float* inputs, const float* B) {
#pragma unroll
    for (int i = 0; i < kStateRows * kStateColumns; ++i)
      values_[i] = fmaf(inputs[i / kStateColumns], B[i % kStateColumns], values_[i]);
  }

  // Makes each element `own` times itself plus `other` times its neighbour, where columns 2j and 2j + 1 are neighbours.
  __device__ __forceinline__ void mix_pairs(const float* own, const float* other) {
#pragma unroll
    for (int r = 0; r < kStateRows; ++r) {
      float *row = values_ + r * kStateColumns, neighbours[kStateColumns];
#pragma unroll
      for (int c = 0; c < kStateColumns; ++c) neighbours[c] = kPiece > 1 ? row[c ^ 1] : __shfl_xor_sync(~0u, row[c], 1);
#pragma unroll
      for (int c = 0; c < kStateColumns; ++c) row[c] = fmaf(other[c], neighbours[c], own[c] * row[c]);
    }
  }

  // S . B, as `advance` gives S . C.
  __device__ __forceinline__ float dot(const float* B) const {
    float sums[kStateRows] = {};
#pragma unroll
    for (int i = 0; i < kStateRows * kStateColumns; ++i) {
      sums[i / kStateColumns] = fmaf(values_[i], B[i % kStateColumns], sums[i / kStateColumns]);
    }
    return own_total(sums);
  }

  // Updates the state, and returns its product with `C`.
  __device__ __forceinline__ float advance(float decay, float input, const float* B, const float* C) {
    update(decay, input, B);
    return dot(C);
  }

  // Adds this thread's part of weights * (S . C) to the sums of its rows, for `own_total`.
  __device__ __forceinline__ void add_dots(const float* weights, const float* C, float (&sums)[kStateRows]) const {
#pragma unroll
    for (int r = 0; r < kStateRows; ++r) {
      float dot = 0.f;
#pragma unroll
      for (int c = 0; c < kStateColumns; ++c) dot = fmaf(values_[r * kStateColumns + c], C[c], dot);
      sums[r] = fmaf(weights[r], dot, sums[r]);
    }
  }

  // The sum over the thread group, for the thread's own row. In each of the first shuffles a lane gives half of its
  // rows to its partner, until only its own is left.
  __device__ __forceinline__ float own_total(float (&sums)[kStateRows]) const {
#pragma unroll
    for (int half = kStateRows / 2; half > 0; half /= 2) {
      const bool upper = threadIdx.x & half;
#pragma unroll
      for (int r = 0; r < half; ++r) {
        const float kept = upper ? sums[r + half] : sums[r], given = upper ? sums[r] : sums[r + half];
        sums[r] = kept + __shfl_xor_sync(~0u, given, half);
      }
    }
    return thread_group_total<kStateRows>(sums[0], params_.thread_group_bits);
  }

 private:
  __device__ __forceinline__ int64_t offset(int slot) const {
    return flat(slot, params_.heads * params_.p * params_.n, (head_ * params_.p + row_) * params_.n);
  }
  __device__ __forceinline__ int rows(int slot) const { return slot >= 0 ? params_.p - row_ : 0; }

  const StateParams& params_;
  const int head_, row_;
  float values_[kStateRows * kStateColumns];
};

// Calls `f` with a pointer to the type that StatePart takes for this call's state.
template <typename F>
void dispatch_state(const StateParams& params, F&& f) {
  const DType dtype = params.initial ? params.initial.dtype : params.final.dtype;
  const int piece = 16 / size_of(dtype);
  if (params.p % kStateRows || params.n % piece || !start_aligned(piece, params.initial, params.final))
    return f(static_cast<void*>(nullptr));
  dispatch(dtype, [&]<typename S>(S) { f(static_cast<S*>(nullptr)); });
}

}  // namespace jax_ssm
