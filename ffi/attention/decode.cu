// The shapes for 16 queries at a time. The warps divide a tile of keys and values that fills 32 KiB.
#include "attention/attend.cuh"

namespace jax_ssm::attention {
namespace {

template <typename T>
Attender of_type(const Params& p) {
  if (size_of(p.cache.dtype) == 1) {
    if (p.head_size <= 64) return attender<Shape<T, uint8_t, 64, 1, 4, 2>>();
    if (p.head_size <= 128) return attender<Shape<T, uint8_t, 128, 1, 4, 2>>();
    return attender<Shape<T, uint8_t, 256, 1, 4, 1>>();
  }
  if (p.head_size <= 64) return attender<Shape<T, T, 64, 1, 4, 2>>();
  if (p.head_size <= 128) return attender<Shape<T, T, 128, 1, 4, 1>>();
  return attender<Shape<T, T, 256, 1, 2, 1>>();
}

}  // namespace

Attender decode_kernel(const Params& p) {
  return p.inputs[kQuery].dtype == DType::kBfloat16 ? of_type<bfloat16>(p) : of_type<float16>(p);
}

}  // namespace jax_ssm::attention
