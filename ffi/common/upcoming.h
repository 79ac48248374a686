// What a decoding kernel brings into L2 for the custom call after it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/call.h"

namespace jax_ssm {

// The start of a matrix that a later kernel reads.
struct Upcoming {
  const char* data;
  int bytes;  // a multiple of 16
};

constexpr int64_t kUpcomingBytes = 8 << 20;  // about what memory delivers between two custom calls; more is slower

inline Upcoming start_of(const Buffer& matrix) {
  if (reinterpret_cast<uintptr_t>(matrix.data) % 16) return {};
  const int64_t bytes = matrix ? matrix.size() * size_of(matrix.dtype) / 16 * 16 : 0;
  return {matrix.as<const char>(), static_cast<int>(std::min(bytes, kUpcomingBytes))};
}

}  // namespace jax_ssm
