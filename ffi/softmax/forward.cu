#include "common/math.cuh"
#include "softmax/logits.cuh"

namespace jax_ssm::softmax {
namespace {

// The largest of some logits, and the sum of their weights.
struct Total {
  float top = -INFINITY, sum = 0;

  // exp(logit - top), which is 0 for a logit of -infinity even if all are.
  __device__ __forceinline__ float weight(float logit) const {
    return ptx::exp2(kLog2E * (logit - (top == -INFINITY ? 0.f : top)));
  }

  __device__ __forceinline__ void raise_top(float candidate) {
    const float old = top;
    top = fmaxf(top, candidate);
    sum *= weight(old);
  }

  __device__ __forceinline__ void add(const Total& other) {
    raise_top(other.top);
    sum += other.sum * weight(other.top);
  }

  __device__ __forceinline__ Total over_team(int team) const {
    Total all = *this;
    all.raise_top(thread_group_max(top, team, team_scratch()));
    all.sum = thread_group_sum(all.sum, team, team_scratch());
    return all;
  }
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) softmax_forward(const Launch<ForwardParams> launch) {
  const ForwardParams& params = launch.params;
  const Plan& plan = launch.plan;
  const Share<T, 1> share(params.rows, plan, params.x);
  const Logits<T> logits(params, share);

  // Sum the weights. Those of the last batch stay in `values`, relative to the thread's own top.
  float values[Share<T, 1>::kValues];
  Total own;
#pragma unroll 1
  for (int batch = 0; batch < plan.batches; ++batch) {
    share.await(batch);
    logits.load(batch, values);
    float top = -INFINITY;
#pragma unroll
    for (const float value : values) top = fmaxf(top, value);
    own.raise_top(top);
#pragma unroll
    for (float& value : values) own.sum += value = own.weight(value);
  }
  float lones[kEdges] = {-INFINITY, -INFINITY};
  if (share.has_edges()) logits.load_lones(lones);

  Total all;
  if (launch.phase == Phase::kFinish) {
    for (int part = share.rank; part < params.rows.parts; part += plan.team) {
      all.add({share.partials(params.rows, part)[0], share.partials(params.rows, part)[1]});
    }
  } else {
    all = own;
    all.raise_top(fmaxf(lones[0], lones[1]));
    all.sum += all.weight(lones[0]) + all.weight(lones[1]);
  }
  all = all.over_team(plan.team);
  if (launch.phase == Phase::kPartials) {
    float* partials = share.partials(params.rows, share.part);
    if (share.rank == 0 && !share.idle) partials[0] = all.top, partials[1] = all.sum;
    return;
  }

  // Write from the last batch to the first, so that any that did not fit on chip are most likely in L2.
  const float inverse = all.sum == 0 ? 0.f : ptx::reciprocal(all.sum);
  if (share.has_edges()) {
#pragma unroll
    for (int edge = 0; edge < kEdges; ++edge) share.store_lone(params.y, edge, all.weight(lones[edge]) * inverse);
  }
  float factor = all.weight(own.top) * inverse;
#pragma unroll 1
  for (int batch = plan.batches - 1;; --batch) {
#pragma unroll
    for (float& value : values) value *= factor;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) share.store(params.y, batch, i, values + i * Share<T, 1>::kSize);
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
