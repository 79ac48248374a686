// One call of decode_attention, and the kernels that serve it.
#pragma once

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
  const void* data;  // [row, token, head, feature]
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

  // Whether eight features are all turned or all left, and have their partners in one other eight.
  bool even() const { return pairs % (interleaved ? 4 : 8) == 0; }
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
  char* fresh[2];       // [row, token, group, feature]: the new tokens, while a ring's old ones are needed; or null
};

// Where teams of blocks leave their parts of the rows that they share. A team has two slots: 0 for a row that an
// earlier team began, and 1 for a row that it begins and does not end.
struct Partials {
  int teams;       // 0 if each row has blocks of its own
  bool clustered;  // whether the blocks of a group are a cluster, which needs none of the arrays
  float* sums;     // [team, slot, token, head, feature]
  float2* totals;  // [team, slot, token, head]: the largest logit, and the sum of weights relative to it
  int2* rows;      // [team]: the row in slot 1, and the number of teams that share it; or zeros
};

struct Params {
  int rows, tokens, head_size;
  int groups;            // that are attended to: the cache's, or with `own_group` one
  int heads_per_group;   // 0 for a call that only appends
  const int* own_group;  // [], or null
  Input inputs[3];       // by InputName; cross-attention has no key or value
  Cache cache;
  Rope rope;
  const int* past;     // [row]
  const int* lengths;  // [row], or null

  float scale, softcap;  // no cap is 0
  int reach;             // the most keys that a query sees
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
  int* jobs_taken;  // [], by the blocks of Hopper's prefill; null up to 64 queries a group

  // The launchers set these.
  Divisor by_groups, by_heads_per_group, by_teams;
  bool appends_inline;  // whether the decoding kernel also stores the new tokens

  __host__ __device__ bool appends() const { return inputs[kKey].data != nullptr; }
  __host__ __device__ int heads() const { return inputs[kQuery].heads; }
  __host__ __device__ int queries() const { return tokens * heads_per_group; }  // of one row and group

  // Whether the call cannot be computed in the queries' 16-bit type. The 16-bit kernels approximate tanh within about
  // 3e-7, and the cap multiplies that error.
  bool needs_float32() const {
    const DType dtype = inputs[kQuery].dtype;
    return dtype == DType::kFloat32 || (cache.dtype != dtype && size_of(cache.dtype) > 1) || softcap > 256.f;
  }
};

// What starting and ending a row costs a block, in tiles of keys.
constexpr int kRowCost = 2;

// How a kernel that attends divides a row.
struct Tiling {
  int queries, keys;
};

struct Attender {
  void (*launch)(const Params&, const Device&);
  Tiling tile;
};

// Each returns the kernel for the call's types and head size. The first two take 16-bit queries.
Attender decode_kernel(const Params& params);     // a cache of their type, or of 8 bits in rows of whole vectors
Attender warpgroup_kernel(const Params& params);  // a cache of their type, up to 128 features, and Hopper
Attender general_kernel(const Params& params);

// Writes the new tokens to the cache or, if `to_fresh`, beside it.
void store(const Params& params, bool to_fresh, const Device& device);

// Writes the queries to `out`, which has their type.
void prepare_queries(const Params& params, const Device& device);

// Turns the logits that attending left in `weights` into probabilities.
void normalize_weights(const Params& params, const Device& device);

void merge_rows(const Params& params, const Device& device);

// Runs the kernels that the call needs. `params.partials.teams` is the most that the scratch can hold.
void forward(Params params, const Device& device);

}  // namespace jax_ssm::attention
