// One call of decode_attention, and the kernels that serve it.
//
// A row is one sequence of the batch, or one request. A token's index counts the tokens before it in its row, and a
// cell is the place in the cache that holds its key and value. A group is one head of keys and values with the query
// heads that share it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"
#include "common/index.h"

namespace jax_ssm::attention {

// An array of up to four axes, aligned to the right, of which any may broadcast. Null if absent.
struct Broadcast {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t strides[4] = {};

  __host__ __device__ explicit operator bool() const { return data != nullptr; }
  __device__ int64_t offset(int i, int j, int k, int l) const {
    return i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
  __device__ float number(int i, int j, int k, int l) const { return Floats{data, dtype}[offset(i, j, k, l)]; }
  __device__ bool flag(int i, int j, int k, int l) const { return static_cast<const bool*>(data)[offset(i, j, k, l)]; }
  __device__ float factor(int l = 0) const { return data ? number(0, 0, 0, l) : 1.f; }
};

// q, k or v, which stands for (data * scale + bias) * gain, rounded to `dtype`.
struct Input {
  char* data;  // [row, token, head, feature]
  DType stored, dtype;
  int heads;
  Broadcast scale, bias, gain;  // [], [head, feature], [row, 1, head, feature]
};

enum InputName : int { kKey, kValue, kQuery };

struct Rope {
  int pairs;  // 0 without RoPE
  bool interleaved;
  float scale;               // multiplies the rotated features
  const float* frequencies;  // [pair], or null for tables
  Floats cos, sin;           // [position, pair]
  int table_size;
  const int* positions;  // [row, token], or null for the tokens' indices

  // Whether each vector of eight features is either wholly rotated or not at all, and has all its partners in one
  // vector.
  bool fills_vectors() const { return pairs % (interleaved ? 4 : 8) == 0; }
};

// A plain cache is a pool with one page a row.
struct Cache {
  char* cells[2];  // keys and values, [page, cell, group, feature]
  DType dtype;
  int groups, capacity, pages, page_size;
  Divisor by_capacity, by_page_size;
  bool ring;
  const int* table;     // [row, capacity / page_size], or null
  Broadcast scales[2];  // [group]
  char* fresh[2];       // [row, token, group, feature]: the new tokens, if they are not read from `cells`; or null
};

// The partial results of rows whose keys are divided among several splits (schedule.cuh). Only a split's first and last
// rows can be such rows, so it has two slots: 0 for a row that an earlier split began, and 1 for a row that it begins
// and does not finish.
struct Partials {
  int splits;      // 0 if each row has blocks of its own
  bool clustered;  // whether the blocks of a group are a cluster, which needs none of the arrays
  float* sums;     // [split, slot, token, head, feature]
  float2* totals;  // [split, slot, token, head]: the largest logit, and the sum of weights relative to it
  int2* rows;      // [split]: the row in slot 1, and the number of splits that share it; or zeros
};

// With offsets, the new tokens of all rows lie end to end, and arrays with the axes [row, token] have the one axis
// [token] instead. Such a call takes two passes (forward.cc). Each serves the rows that have from `fewest_tokens` to
// `Params::tokens` new tokens, and counts the others as having none.
struct Packing {
  const int* offsets;  // [row + 1], or null
  int tokens;          // of the arrays
  int short_tokens;    // the most that a row of the first pass has
  int fewest_tokens;
  int* tile_ends;  // [row]: the tiles of queries in it and all earlier rows; null in the first pass
};

struct Params {
  int rows, tokens, head_size;
  int groups;            // the cache's groups, or 1 with `own_group`
  int heads_per_group;   // 0 for a call that only appends
  const int* own_group;  // []: the one group that this device's heads read, if heads are sharded finer than groups
  Input inputs[3];       // by InputName; cross-attention has no key or value
  Cache cache;
  Rope rope;
  const int* past;     // [row]: the tokens that it held before the call
  const int* lengths;  // [row]: its real new tokens, or null
  int most_past;       // `past` is clipped to this, so that every index is an int
  Packing packing;

  float scale, softcap;  // softcap is 0 if there is none
  int window;            // the most keys that a query sees
  Broadcast mask, bias;  // [row, head, token, cell]
  Broadcast head_mask;   // [row, head]
  Floats slopes, sinks;  // [head]
  const int* beams;      // [row, cell], or null
  int beam_width;

  void* out;  // [row, token, head, feature]
  DType out_dtype;
  Broadcast out_scale;  // []
  float* weights;       // [row, head, token, cell], or null
  Partials partials;
  int* job_counter;  // []: hands out the jobs of Hopper's prefill; null if that cannot serve the call

  // The launchers set these.
  Divisor by_groups, by_heads_per_group, by_splits;
  bool appends_inline;  // whether the kernel that attends also stores the new tokens

  __host__ __device__ bool appends() const { return inputs[kKey].data != nullptr; }
  __host__ __device__ int heads() const { return inputs[kQuery].heads; }
  __host__ __device__ int queries() const { return tokens * heads_per_group; }  // of one row and group, at most

  // The most tiles of `size` queries that one group has in all the rows.
  int64_t query_tiles(int size) const {
    if (!packing.tile_ends) return int64_t{rows} * ceil_div(queries(), size);
    return queries() / size + std::min(rows, tokens / packing.fewest_tokens);
  }

  // Whether the call cannot be computed in the queries' 16-bit type. The 16-bit kernels approximate tanh within about
  // 3e-7, and the cap multiplies that error.
  bool needs_float32() const {
    const DType dtype = inputs[kQuery].dtype;
    return dtype == DType::kFloat32 || (cache.dtype != dtype && size_of(cache.dtype) > 1) || softcap > 256.f;
  }
};

// What starting and ending a row costs a block, in tiles of keys.
constexpr int kRowCost = 2;

// How many queries and keys a block takes at a time.
struct Tiling {
  int queries, keys;
};

struct AttentionKernel {
  void (*launch)(const Params&, const Device&);
  Tiling tile;
};

// Each returns the instantiation for the call's types and head size. forward.cc checks that the kernel can serve it.
AttentionKernel decode_kernel(const Params& params);
AttentionKernel prefill_kernel(const Params& params);
AttentionKernel general_kernel(const Params& params);

// Writes the new tokens to the cache or, if `to_fresh`, to `cache.fresh`. It also clears `job_counter`.
void store(const Params& params, bool to_fresh, const Device& device);

// Applies the queries' Affine and RoPE, and writes them to `out`, which serves as scratch until the output replaces
// them.
void prepare_queries(const Params& params, const Device& device);

// Fills `packing.tile_ends`, if it is there, for tiles of `tile_queries`. Gives zeros to the tokens of no request.
void prepare_packed(const Params& params, int tile_queries, const Device& device);

// Turns the logits that attending left in `weights` into probabilities.
void normalize_weights(const Params& params, const Device& device);

// Merges the partial results, if there are any.
void merge_splits(const Params& params, const Device& device);

// Runs the kernels that the call needs. `params.partials.splits` is the most that the scratch can hold.
void forward(Params params, const Device& device);

}  // namespace jax_ssm::attention
