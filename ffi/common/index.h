// Cheap index arithmetic, for kernels so short that it is much of their work.
#pragma once

#include <bit>
#include <cstdint>

#include "common/dtype.h"

namespace jax_ssm {

// The place of an element in a matrix of any size, in one instruction.
__device__ __forceinline__ int64_t flat(uint32_t row, uint32_t stride, uint32_t column) {
  return uint64_t{row} * stride + column;
}

// Divides numbers below 2^31 by a product and a shift (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor(uint32_t value = 1)
      : shift_(31 + std::bit_width(value - 1)), multiplier_(ceil_div(uint64_t{1} << shift_, value)) {}

  friend __device__ __forceinline__ int operator/(uint32_t n, const Divisor& d) {
    return uint64_t{n} * d.multiplier_ >> d.shift_;
  }

 private:
  uint32_t shift_, multiplier_;
};

}  // namespace jax_ssm
