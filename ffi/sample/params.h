// One call of the sampler. docs/kernels/sample.md has the method.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jax_ssm::sample {

constexpr int kMaxLogprobs = 20;
constexpr int kNotFinite = -1;  // in place of a token

// The fields of jax_ssm/_ops/sample/settings.py. Zero turns each one off.
struct Settings {
  float temperature;
  int top_k;
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int logprobs;  // 1 for the token's own, and 1 more for each of the likeliest
  uint32_t key_high, key_low;
};

struct Params {
  int rows, vocabulary, count_rows;  // b, v and m; v is below 2^30
  int parts, part_size;              // how `sample_ranges` divides a row: into at most 1024 parts
  bool overlaps;                     // whether the second kernel starts early
  const float* logits;               // [b, v]
  const Settings* settings;          // [b]
  const int* positions;              // [b]; null with `given`
  const int* given;                  // [b], the tokens to score; null to pick them
  const int* counts;                 // [m, v]: 2 for each time in the answer, plus 1 if in the prompt; or null
  const int* slots;                  // [b], with `counts`
  float* penalized;                  // [b, v], scratch, with `counts`
  void* ranges;                      // [b, parts, 3] words, scratch
  int* tokens;                       // [b]
  float* logprobs;                   // [b]
  int* top_tokens;                   // [b, kMaxLogprobs]
  float* top_logprobs;               // [b, kMaxLogprobs]
};

void forward(const Params& params, const Device& device);

}  // namespace jax_ssm::sample
