// Small correct kernels, whose results test_emulator.py knows.
#include "common/call.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/mma/tile.cuh"

namespace jax_ssm {
namespace {

template <typename T>
struct ProductParams {
  const T *a, *b;  // [blocks, 64, 64]
  float* product;  // [blocks, 64, 64]
  T* transposed;   // [blocks, 64, 64], of a
};

template <typename T>
__global__ void __launch_bounds__(128) product_kernel(const __grid_constant__ ProductParams<T> params) {
  Tile<T>* tiles = reinterpret_cast<Tile<T>*>(shared_memory());
  const int start = blockIdx.x * kTile * kTile, row = threadIdx.x / 32 * 16;
  for (int i = threadIdx.x * Tile<T>::kVector; i < kTile * kTile; i += blockDim.x * Tile<T>::kVector) {
    ptx::copy_async(tiles[0].at(i / kTile, i % kTile), params.a + start + i);
    ptx::copy_async(tiles[1].at(i / kTile, i % kTile), params.b + start + i);
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
  __syncthreads();

  const WarpTile<T> a = load_warp_tile<kAsStored>(tiles[0], row);
  WarpTile<float> product = {};
  for (int n = 0; n < 4; ++n) {
    for (int k = 0; k < 4; ++k)
      mma(product.fragments[n], a.fragments[k], load_fragment<kTransposed>(tiles[1], 16 * n, 16 * k));
  }
  for_each_pair([&](int j, int i) {
    float* target = params.product + start + (row + fragment_row(i)) * kTile + fragment_column(j);
    *reinterpret_cast<float2*>(target) = product.pair(j, i);
  });

  store_warp_tile<kTransposed>(a, tiles[2], row);
  __syncthreads();
  for (int i = threadIdx.x; i < kTile * kTile; i += blockDim.x) {
    params.transposed[start + i] = *tiles[2].at(i / kTile, i % kTile);
  }
}

void product(const Call& call) {
  const Buffer a = call.operand("a");
  dispatch(a.dtype, [&]<typename T>(T) {
    launch(
        product_kernel<T>, {a.dim(0), 128, 3 * sizeof(Tile<T>)}, call.device,
        {a.as<T>(), call.operand("b").as<T>(), call.result("product").as<float>(), call.result("transposed").as<T>()});
  });
}

struct CollectivesParams {
  const int* x;  // [blocks, 128]
  int* y;        // [blocks, 128, 9]
};

// A fifth warp exits at once, and no barrier waits for it.
__global__ void collectives_kernel(const CollectivesParams params) {
  if (threadIdx.x >= 128) return;
  __shared__ int values[128];
  const int index = blockIdx.x * 128 + threadIdx.x, x = params.x[index];
  int* y = params.y + 9 * index;
  y[0] = warp_prefix_sum(x);
  y[1] = warp_sum(x, 8);
  y[2] = __shfl_down_sync(~0u, x, 3, 16);
  y[3] = __shfl_sync(lane_id() < 16 ? 0xffffu : 0xffff0000u, x, 5, 16);
  y[4] = __popc(__ballot_sync(~0u, x % 2));
  y[5] = __reduce_max_sync(~0u, x);
  y[6] = __syncthreads_count(x % 2);
  values[threadIdx.x] = x;
  ptx::barrier(1 + threadIdx.x / 64, 64);
  y[7] = values[threadIdx.x ^ 63];
  y[8] = x;
  emulator::meet_warpgroup(y[8], [](int* const* all) {
    for (int i = 0; i < 64; ++i) std::swap(*all[i], *all[127 - i]);
  });
}

void collectives(const Call& call) {
  const Buffer x = call.operand("x");
  launch(collectives_kernel, {x.dim(0), 160}, call.device, {x.as<int>(), call.result("y").as<int>()});
}

const Register<product> kProduct("probe_product");
const Register<collectives> kCollectives("probe_collectives");

}  // namespace
}  // namespace jax_ssm
