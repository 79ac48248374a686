// One call that moves rows between the order of the tokens and the order of the experts.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::dispatching {

struct Params {
  int tokens, top_k, width;
  const int* places;  // [tokens, top_k], a permutation of the rows; any other value is skipped
  Floats by_token;    // [tokens, width]
  Floats by_row;      // [tokens * top_k, width], of the same type
};

void to_rows(const Params& params, const Device& device);
void to_tokens(const Params& params, const Device& device);

}  // namespace jax_ssm::dispatching
