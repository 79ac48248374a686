// A copy through shared memory with a choice of bugs, each of which the emulator must expose.
#include "common/call.h"
#include "common/launch.cuh"
#include "common/ptx/instructions.cuh"

namespace jax_ssm {
namespace {

// In the order of BUGS in test_emulator.py.
enum Bug {
  kNone,
  kNoWait,
  kNoBarrier,
  kUnwrittenStatic,
  kUnwrittenResult,
  kReadPastEnd,
  kWriteBeforeStart,
  kWriteOperand,
  kPastSharedMemory,
  kMisalignedCopy,
  kMisalignedLoad,
  kDivergentShuffle,
};

struct Params {
  float *x, *y;  // [blocks, 256]; each row of y is that of x with its halves swapped
  Bug bug;
};

__global__ void swap_halves_kernel(const Params params) {
  __shared__ float unwritten[64];
  const Bug bug = params.bug;
  float4* staged = reinterpret_cast<float4*>(shared_memory());
  const int start = 256 * blockIdx.x + 4 * threadIdx.x;
  float *x = params.x + start, *y = params.y + start;

  ptx::copy_async(staged + threadIdx.x, x + (bug == kMisalignedCopy));
  ptx::commit_copies();
  bug == kNoWait ? ptx::wait_copies<1>() : ptx::wait_copies<0>();
  if (bug == kDivergentShuffle && threadIdx.x % 2) __shfl_xor_sync(~0u, start, 1);
  if (bug != kNoBarrier) __syncthreads();

  float4 value = staged[(threadIdx.x ^ 32) + (bug == kPastSharedMemory)];
  if (bug == kNone) unwritten[threadIdx.x] = 0.f;
  if (bug == kUnwrittenStatic) value.x += unwritten[threadIdx.x];
  if (bug == kReadPastEnd) value.x += x[4];
  if (bug == kMisalignedLoad) value = *reinterpret_cast<const float4*>(x + 2);
  if (bug == kWriteBeforeStart) y[-1] = 0.f;
  if (bug == kWriteOperand) x[0] = 0.f;
  if (bug != kUnwrittenResult) *reinterpret_cast<float4*>(y) = value;
}

void swap_halves(const Call& call) {
  const Buffer x = call.operand("x");
  const Grid grid{x.dim(0), static_cast<int>(call.integer("threads")), static_cast<int>(call.integer("shared_bytes"))};
  launch(swap_halves_kernel, grid, call.device,
         {x.as<float>(), call.result("y").as<float>(), static_cast<Bug>(call.integer("bug"))});
}

const Register<swap_halves> kSwapHalves("probe_swap_halves");

}  // namespace
}  // namespace jax_ssm
