// Applies the gate and the norm to an input that is too large for every block of the projection to do so.
#include <algorithm>

#include "common/launch.cuh"
#include "common/ptx/pdl.cuh"
#include "common/thread_group.cuh"
#include "project/input.cuh"

namespace jax_ssm::project {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kSliceWithoutNorm = 1024;  // small enough for a block to find room beside the previous kernel's

struct Plan : Params {
  int slice, slices;  // the features that a block has, and the blocks of a row
};

// Grid: a block for each slice of each row. With a norm, a slice is one of its groups.
// Warps: all alike. A thread keeps its first eight features in registers, and reads any further ones twice.
// Shared memory: the scratch of one sum.
__global__ void __launch_bounds__(kMaxThreads) project_prepare(const __grid_constant__ Plan plan) {
  const int row = blockIdx.x / plan.slices, begin = blockIdx.x % plan.slices * plan.slice;
  const int end = min(begin + plan.slice, plan.k), first = begin + threadIdx.x * kInputVector;
  const int step = blockDim.x * kInputVector;
  if (plan.pdl.launches_dependents) ptx::pdl_launch_dependents();
  if (plan.pdl.starts_early) {
    InputVector::prefetch_scale(plan, first, first < end);
    ptx::pdl_wait();
  }

  float values[kInputVector], factor = 1.f;
  const auto read = [&](int at, float* to) { return InputVector::load(plan, row, at, at < end).to(plan, to); };
  float squares = read(first, values);
  if (plan.scale) {
    float unused[kInputVector];
#pragma unroll 1
    for (int at = first + step; at < end; at += step) squares += read(at, unused);
    factor = rsqrtf(thread_group_sum(squares, blockDim.x) / plan.slice + plan.epsilon);
  }
#pragma unroll 1
  for (int at = first; at < end; at += step) {
    if (at > first) read(at, values);
#pragma unroll
    for (float& value : values) value *= factor;
    AnyVector<kInputVector>::store(plan.prepared,
                                   plan.rows > kMaxRows ? flat(row, plan.k, at) : prepared_place(row, at), values);
  }

  if (!plan.exchange) return;
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < plan.rows * plan.matrices[0].columns;
       i += gridDim.x * blockDim.x) {
    plan.exchange[i] = kNoSum;
  }
}

}  // namespace

void prepare(const Params& params, Pdl pdl, const Device& device) {
  const int slice = params.scale ? params.k / params.groups : std::min(params.k, kSliceWithoutNorm);
  Plan plan = {params, slice, ceil_div(params.k, slice)};
  plan.pdl = pdl;
  const int threads = std::min(kMaxThreads, 32 * ceil_div(slice, 32 * kInputVector));
  launch(project_prepare,
         {.blocks = params.rows * plan.slices,
          .threads = threads,
          .starts_early = pdl.starts_early,
          .leaves_room = pdl.launches_dependents},
         device, plan);
}

}  // namespace jax_ssm::project
