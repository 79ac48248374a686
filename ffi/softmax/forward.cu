// y = softmax(x * scale + slope * mask), with the running maximum and sum of online softmax.
#include "common/math.cuh"
#include "softmax/logits.cuh"

namespace jax_ssm::softmax {
namespace {

// The largest of some logits, and the sum of their weights.
struct OnlineSum {
  float maximum = -INFINITY, sum = 0;

  // exp(logit - maximum), which is 0 for a logit of -infinity even if all are.
  __device__ __forceinline__ float weight(float logit) const {
    return ptx::exp2(kLog2E * (logit - (maximum == -INFINITY ? 0.f : maximum)));
  }

  __device__ __forceinline__ void raise_maximum(float candidate) {
    const float old = maximum;
    maximum = fmaxf(maximum, candidate);
    sum *= weight(old);
  }

  __device__ __forceinline__ void add(const OnlineSum& other) {
    raise_maximum(other.maximum);
    sum += other.sum * weight(other.maximum);
  }

  __device__ __forceinline__ OnlineSum over_thread_group(int thread_group) const {
    OnlineSum all = *this;
    all.raise_maximum(thread_group_max(maximum, thread_group, reduction_scratch()));
    all.sum = thread_group_sum(all.sum, thread_group, reduction_scratch());
    return all;
  }
};

// Grid: a thread group for each part of each row. Groups of up to 32 threads share a block; a larger one is a block.
// Warps: all alike. A thread sums the weights of its columns, the group combines the sums, and each writes its y.
// Shared memory: the reduction's scratch, and then as many of a long row's batches as fit.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads) softmax_forward(const Launch<ForwardParams> launch) {
  const ForwardParams& params = launch.params;
  const Plan& plan = launch.plan;
  const ThreadColumns<T, 1> columns(params.rows, plan, params.x);
  const Logits<T> logits(params, columns);

  // Sum the weights. Those of the last batch stay in `values`, relative to the thread's own maximum.
  float values[ThreadColumns<T, 1>::kValues];
  OnlineSum own;
#pragma unroll 1
  for (int batch = 0; batch < plan.batches; ++batch) {
    columns.wait_for_batch(batch);
    logits.load(batch, values);
    float maximum = -INFINITY;
#pragma unroll
    for (const float value : values) maximum = fmaxf(maximum, value);
    own.raise_maximum(maximum);
#pragma unroll
    for (float& value : values) own.sum += value = own.weight(value);
  }
  float edges[kEdges] = {-INFINITY, -INFINITY};
  if (columns.has_edges()) logits.load_edges(edges);

  OnlineSum all;
  if (launch.phase == Phase::kFinish) {
    for (int part = columns.rank; part < params.rows.parts; part += plan.thread_group) {
      all.add({columns.partials(params.rows, part)[0], columns.partials(params.rows, part)[1]});
    }
  } else {
    all = own;
    all.raise_maximum(fmaxf(edges[0], edges[1]));
    all.sum += all.weight(edges[0]) + all.weight(edges[1]);
  }
  all = all.over_thread_group(plan.thread_group);
  if (launch.phase == Phase::kPartials) {
    float* partials = columns.partials(params.rows, columns.part);
    if (columns.rank == 0 && !columns.idle) partials[0] = all.maximum, partials[1] = all.sum;
    return;
  }

  // Write from the last batch to the first, so that any that did not fit on chip are most likely in L2.
  const float inverse = all.sum == 0 ? 0.f : ptx::reciprocal(all.sum);
  if (columns.has_edges()) {
#pragma unroll
    for (int edge = 0; edge < kEdges; ++edge) columns.store_edge(params.y, edge, all.weight(edges[edge]) * inverse);
  }
  float factor = all.weight(own.maximum) * inverse;
#pragma unroll 1
  for (int batch = plan.batches - 1;; --batch) {
#pragma unroll
    for (float& value : values) value *= factor;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) columns.store(params.y, batch, i, values + i * ThreadColumns<T, 1>::kSize);
    if (batch == 0) break;
    logits.load(batch - 1, values);
#pragma unroll
    for (float& value : values) value = all.weight(value);
    factor = inverse;
  }
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  dispatch(params.rows.dtype, [&]<typename T>(T) { launch_rows<T, 1>(softmax_forward<T>, params, device); });
}

}  // namespace jax_ssm::softmax
