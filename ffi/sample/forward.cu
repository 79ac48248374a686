// Picks a token from each row of logits, by that row's settings. A row makes only the passes that its settings need.
#include <cfloat>

#include "common/index.h"
#include "common/launch.cuh"
#include "common/ptx/pdl.cuh"
#include "common/thread_group.cuh"
#include "sample/params.h"
#include "sample/select.cuh"

namespace jax_ssm::sample {
namespace {

// The first word of Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is JAX's generator.
__device__ __forceinline__ uint32_t threefry(uint32_t key0, uint32_t key1, uint32_t x0, uint32_t x1) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key0, key1, key0 ^ key1 ^ 0x1bd11bdau};
  x0 += keys[0], x1 += keys[1];
#pragma unroll
  for (int i = 0; i < 5; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      x0 += x1;
      x1 = __funnelshift_l(x1, x1, kRotations[i % 2][j]) ^ x0;
    }
    x0 += keys[(i + 1) % 3], x1 += keys[(i + 2) % 3] + i + 1;
  }
  return x0;
}

// Among runners that each divide their weight by an exponential random number, the highest key wins with a probability
// in proportion to its weight. The key is never 0.
__device__ __forceinline__ uint32_t race_key(const Settings& settings, int position, int runner, float weight) {
  const uint32_t bits = threefry(settings.key_high, settings.key_low, position, runner);
  const float uniform = fminf((__uint2float_rn(bits) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
  return key_of(fmaxf(weight / -log1pf(-uniform), 0.f));
}

// Writes the row's logits with their penalties to `penalized`.
__device__ __forceinline__ Row penalize(const Row& row, const Settings& settings, const int* counts, float* penalized) {
  struct Token {
    float logit;
    int count;
  };
  const auto load = [&](int64_t id) { return Token{row.logits[id], counts[id]}; };
  Range range;
  for_own_ids<8>(row.size, load, [&](Token token, int id) {
    float x = token.logit;
    if (token.count != 0) {
      const float repetition = settings.repetition_penalty, times = token.count >> 1;
      if (repetition != 0.f) x = x < 0.f ? x * repetition : x / repetition;
      x -= settings.frequency_penalty * times + (times > 0.f ? settings.presence_penalty : 0.f);
    }
    penalized[id] = x = fminf(fmaxf(x, -FLT_MAX), FLT_MAX);
    range.add(x, id);
  });
  return {range.of_block(), penalized, row.size};
}

// The weights become whole numbers that add up to about 2^31.
__device__ __forceinline__ Cut top_p(const Row& row, Histogram& histogram, Cut outer, float coldness, float share) {
  float sum = 0.f;
  row.for_each([&](float x, int id) { sum += outer.keeps(x, id) ? row.weight(x, coldness) : 0.f; });
  const float scale = 0x1p31f / thread_group_sum(sum, kThreads);
  return narrow(
      row, histogram, outer, [&](float x) { return static_cast<uint32_t>(fmaf(row.weight(x, coldness), scale, 0.5f)); },
      [&](uint32_t total) { return static_cast<uint32_t>(ceil(double{share} * total)); });
}

// One race among the threads, each with the weight of all its tokens, and one among the winner's tokens.
__device__ __forceinline__ int draw(const Row& row, Histogram& histogram, const Settings& settings, int position) {
  const float coldness = 1.f / settings.temperature;
  Cut cut = {row.lowest};
  if (settings.top_k > 0 && settings.top_k < row.size) cut = top_k(row, histogram, settings.top_k);
  if (settings.top_p > 0.f && settings.top_p < 1.f) cut = top_p(row, histogram, cut, coldness, settings.top_p);
  const auto weight = [&](float x, int id) {
    const float uncut = row.weight(x, coldness);
    return cut.keeps(x, id) && uncut >= settings.min_p ? uncut : 0.f;
  };

  float sum = 0.f;
  row.for_each([&](float x, int id) { sum += weight(x, id); });
  Best group, token;
  group.offer(race_key(settings, position, threadIdx.x, sum), threadIdx.x);
  const int first = group.of_block().id;  // a thread without tokens can only tie, and thread 0 has one
  for (int member = threadIdx.x; member < ceil_div(row.size - first, kThreads); member += kThreads) {
    const int id = first + member * kThreads;
    token.offer(race_key(settings, position, kThreads + member, weight(row.logits[id], id)), id);
  }
  return token.of_block().id;
}

// Writes the first `wanted` log-probabilities: the token's, and then those of the likeliest.
__device__ __forceinline__ void report(const Params& params, const Row& row, Histogram& histogram, int token,
                                       int wanted) {
  __shared__ int listed, ids[kMaxLogprobs];
  __shared__ float logits[kMaxLogprobs];
  const int count = min(min(max(wanted, 1) - 1, kMaxLogprobs), row.size), own = threadIdx.x;
  float normalizer = 0.f;
  if (wanted > 0) {
    row.for_each([&](float x, int) { normalizer += row.weight(x, 1.f); });
    normalizer = logf(thread_group_sum(normalizer, kThreads));
  }
  const auto logprob = [&](float x) { return (x - value_of(row.best.key)) - normalizer; };
  if (own == 0) params.logprobs[blockIdx.x] = wanted > 0 ? logprob(row.logits[token]) : 0.f;

  // The likeliest are listed in any order. Each then counts those that come before it.
  if (count > 0) {
    if (own == 0) listed = 0;
    const Cut cut = top_k(row, histogram, count);
    row.for_each([&](float x, int id) {
      if (!cut.keeps(x, id)) return;
      const int place = atomicAdd(&listed, 1);
      ids[place] = id, logits[place] = x;
    });
    __syncthreads();
  }
  if (own >= kMaxLogprobs) return;
  int rank = own;
  if (own < count) {
    const Cut through = {key_of(logits[own]), ids[own]};
    rank = -1;
    for (int i = 0; i < count; ++i) rank += through.keeps(logits[i], ids[i]);
  }
  params.top_tokens[flat(blockIdx.x, kMaxLogprobs, rank)] = own < count ? ids[own] : -1;
  params.top_logprobs[flat(blockIdx.x, kMaxLogprobs, rank)] = own < count ? logprob(logits[own]) : 0.f;
}

// Grid: a block for each part of each row, so that the pass that every row needs uses the whole card.
// Warps: 32, all alike.
// Shared memory: the reductions' scratch.
__global__ void __launch_bounds__(kThreads, 2) sample_ranges(const __grid_constant__ Params params) {
  if (params.overlaps) ptx::pdl_launch_dependents();
  const int size = params.part_size, first = blockIdx.x % params.parts * size;
  const float* logits = params.logits + flat(blockIdx.x / params.parts, params.vocabulary, first);
  Range range;
  for_own_ids<8>(
      min(size, params.vocabulary - first), [&](int64_t i) { return logits[i]; },
      [&](float x, int i) { range.add(x, first + i); });
  range = range.of_block();
  if (threadIdx.x == 0) static_cast<Range*>(params.ranges)[blockIdx.x] = range;
}

// This block's row, from the ranges of its parts.
__device__ __forceinline__ Row own_row(const Params& params) {
  const Range* parts = static_cast<const Range*>(params.ranges) + flat(blockIdx.x, params.parts, 0);
  const Range part = static_cast<int>(threadIdx.x) < params.parts ? parts[threadIdx.x] : Range{};
  return {part.of_block(), params.logits + flat(blockIdx.x, params.vocabulary, 0), params.vocabulary};
}

// Grid: a block for each row.
// Warps: 32, all alike. Thread i has the tokens whose ids are i modulo 1024, and reads them again in each pass.
// Shared memory: a histogram of 16 KiB, and the reductions' scratch.
__global__ void __launch_bounds__(kThreads) sample_forward(const __grid_constant__ Params params) {
  __shared__ Histogram histogram;
  const Settings settings = params.settings[blockIdx.x];
  const int size = params.vocabulary, slot = params.counts ? params.slots[blockIdx.x] : -1;
  if (params.overlaps) ptx::pdl_wait();
  const Row own = own_row(params);

  int token = kNotFinite;
  if (own.is_finite() && params.given) {
    const int given = params.given[blockIdx.x];
    if (given >= 0 && given < size) token = given;
  } else if (own.is_finite()) {
    Row row = own;
    const bool has_penalty =
        settings.repetition_penalty != 0.f || settings.presence_penalty != 0.f || settings.frequency_penalty != 0.f;
    if (has_penalty && slot >= 0 && slot < params.count_rows) {
      row = penalize(own, settings, params.counts + flat(slot, size, 0), params.penalized + flat(blockIdx.x, size, 0));
    }
    token = settings.temperature > 0.f ? draw(row, histogram, settings, params.positions[blockIdx.x]) : row.best.id;
  }
  if (threadIdx.x == 0) params.tokens[blockIdx.x] = token;
  report(params, own, histogram, token, token == kNotFinite ? 0 : settings.logprobs);
}

}  // namespace

void forward(const Params& params, const Device& device) {
  static_assert(sizeof(Range) == 3 * sizeof(int));
  launch(sample_ranges, {int64_t{params.rows} * params.parts, kThreads}, device, params);
  launch(sample_forward, {.blocks = params.rows, .threads = kThreads, .starts_early = params.overlaps}, device, params);
}

}  // namespace jax_ssm::sample
