// d_x = scale * y * (d_y - sum(y * d_y)).
#include "softmax/work.cuh"

namespace jax_ssm::softmax {
namespace {

// A cotangent counts only where y is not 0, so that the infinite one that log(y) gives a masked element does no harm.
__device__ __forceinline__ float weigh(float y, float cotangent) { return y == 0 ? 0.f : y * cotangent; }

// Grid: a thread group for each part of each row. Groups of up to 32 threads share a block; a larger one is a block.
// Warps: all alike. A thread sums y * d_y over its columns, the group combines the sums, and each writes its d_x.
// Shared memory: the reduction's scratch, and then as many of a long row's batches as fit.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads) softmax_backward(const Launch<BackwardParams> launch) {
  constexpr int kSize = Vector<T>::kSize, kY = 0, kDy = 1;
  const BackwardParams& params = launch.params;
  const Plan& plan = launch.plan;
  const ThreadColumns<T, 2> columns(params.rows, plan, params.y, params.d_y);
  const T edge_y[] = {columns.load_edge(kY, 0), columns.load_edge(kY, 1)};
  const T edge_d_y[] = {columns.load_edge(kDy, 0), columns.load_edge(kDy, 1)};

  // The last batch stays in registers.
  Vector<T> packed_y[kVectors], packed_d_y[kVectors];
  float dot = 0;
#pragma unroll 1
  for (int batch = 0; batch < plan.batches; ++batch) {
    columns.wait_for_batch(batch);
    columns.load(kY, batch, packed_y), columns.load(kDy, batch, packed_d_y);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float y[kSize], d_y[kSize];
      packed_y[i].to(y), packed_d_y[i].to(d_y);
#pragma unroll
      for (int j = 0; j < kSize; ++j) dot += weigh(y[j], d_y[j]);
    }
  }
  dot += weigh(edge_y[0], edge_d_y[0]) + weigh(edge_y[1], edge_d_y[1]);

  if (launch.phase == Phase::kFinish) {
    dot = 0;
    for (int part = columns.rank; part < params.rows.parts; part += plan.thread_group)
      dot += *columns.partials(params.rows, part);
  }
  dot = thread_group_sum(dot, plan.thread_group, reduction_scratch());
  if (launch.phase == Phase::kPartials) {
    if (columns.rank == 0 && !columns.idle) *columns.partials(params.rows, columns.part) = dot;
    return;
  }

#pragma unroll
  for (int edge = 0; edge < kEdges; ++edge) {
    columns.store_edge(params.d_x, edge, params.scale * weigh(edge_y[edge], static_cast<float>(edge_d_y[edge]) - dot));
  }
#pragma unroll 1
  for (int batch = plan.batches - 1;; --batch) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float y[kSize], d_y[kSize], d_x[kSize];
      packed_y[i].to(y), packed_d_y[i].to(d_y);
#pragma unroll
      for (int j = 0; j < kSize; ++j) d_x[j] = params.scale * weigh(y[j], d_y[j] - dot);
      columns.store(params.d_x, batch, i, d_x);
    }
    if (batch == 0) break;
    columns.load(kY, batch - 1, packed_y), columns.load(kDy, batch - 1, packed_d_y);
  }
}

}  // namespace

void backward(const BackwardParams& params, const Device& device) {
  dispatch(params.rows.dtype, [&]<typename T>(T) { launch_rows<T, 2>(softmax_backward<T>, params, device); });
}

}  // namespace jax_ssm::softmax
