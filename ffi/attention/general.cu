// The shapes whose warps divide the queries. They convert any cache to the type of the products as they load it.
#include "attention/attend.cuh"

namespace jax_ssm::attention {
namespace {

template <typename T>
Attender of_16_bits(const Params& p) {
  if (p.head_size <= 64) return attender<Shape<T, T, 64, 4, 1, 4>>();
  if (p.head_size <= 128) return attender<Shape<T, T, 128, 4, 1, 4>>();
  return attender<Shape<T, T, 256, 4, 1, 2>>();
}

}  // namespace

Attender general_kernel(const Params& p) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (dtype == DType::kFloat32 || (p.cache.dtype != dtype && size_of(p.cache.dtype) > 1)) {
    if (p.head_size <= 128) return attender<Shape<float, float, 128, 4, 1, 1>>();
    return attender<Shape<float, float, 256, 2, 1, 1, 2>>();
  }
  return dtype == DType::kBfloat16 ? of_16_bits<bfloat16>(p) : of_16_bits<float16>(p);
}

}  // namespace jax_ssm::attention
