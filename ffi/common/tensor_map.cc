#include "common/tensor_map.h"

#include <cuda.h>

#include <bit>
#include <stdexcept>
#include <string>

namespace jax_ssm {
namespace {

// Asking the runtime for the driver's function keeps the extension loadable on a machine with no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr int kSinceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion, cudaEnableDefault));
  if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled; update it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TensorMap make_tensor_map(const void* data, int width, std::initializer_list<TensorAxis> axes, const Device& device) {
  if (device.loads_only) return {};  // the buffers may have no addresses yet
  static const auto encode = find_encoder();
  constexpr int kMostAxes = 5, kElementBytes = 2, kBoxWidth = 64;
  cuuint64_t sizes[kMostAxes] = {static_cast<cuuint64_t>(width)}, strides[kMostAxes - 1] = {};
  cuuint32_t box[kMostAxes] = {kBoxWidth}, steps[kMostAxes] = {1, 1, 1, 1, 1}, rank = 1;
  for (const TensorAxis& axis : axes) {
    sizes[rank] = axis.size, strides[rank - 1] = axis.stride * kElementBytes, box[rank] = axis.box;
    ++rank;
  }
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes, strides,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(status));
  return std::bit_cast<TensorMap>(map);
}

}  // namespace jax_ssm
