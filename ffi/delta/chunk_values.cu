// Turns held * W into dV = beta * W. They differ only in float16, and where beta is tiny.
#include "common/index.h"
#include "common/launch.cuh"
#include "delta/chunk.cuh"

namespace jax_ssm::delta {
namespace {

constexpr int kValueWarps = 8;

// Grid: a warp for each chunk of each head.
// Warps: all alike. A warp rescales the positions whose `held` is not their beta, eight channels a lane.
// Shared memory: none.
template <typename T>
__global__ void __launch_bounds__(32 * kValueWarps) delta_value_gradients(const ValueGradientParams params) {
  const Problem& problem = params.problem;
  const Extents& extents = problem.extents;
  const uint32_t index = blockIdx.x * kValueWarps + threadIdx.x / 32;
  if (index >= problem.chunk_heads()) return;
  const Chunk chunk = Chunk::numbered(problem.sequences, index / extents.heads);
  if (chunk.unused()) return;
  const Factors& factors = problem.factors[index];
  const auto differs = [&](int place) { return factors.held[place] != factors.beta[place]; };
  if (!__any_sync(~0u, differs(lane_id()) | differs(32 + lane_id()))) return;

  T* const values = static_cast<T*>(params.d_values) + index % extents.heads * extents.p;
  const int places = min(kChunk, chunk.sequence.length - chunk.first);
  for (int i = 8 * lane_id(); i < places * extents.p; i += 8 * 32) {
    const int place = i / extents.p;
    if (!differs(place)) continue;
    T* const octet = values + flat(chunk.sequence.token(chunk.first + place), extents.heads * extents.p, i % extents.p);
    float elements[8];
    Vector<T, 8>::load(octet).to(elements);
#pragma unroll
    for (float& element : elements) element *= factors.beta[place];
    Vector<T, 8>::from(elements).store(octet);
  }
}

}  // namespace

void finish_value_gradients(const ValueGradientParams& params, const Device& device) {
  const Grid grid = {ceil_div(params.problem.chunk_heads(), kValueWarps), 32 * kValueWarps};
  dispatch(params.problem.dtype, [&]<typename T>(T) { launch(delta_value_gradients<T>, grid, device, params); });
}

}  // namespace jax_ssm::delta
