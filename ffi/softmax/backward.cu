// d_x = scale * y * (d_y - sum(y * d_y)).
#include "softmax/share.cuh"

namespace jax_ssm::softmax {
namespace {

// A cotangent counts only where y is not 0, so that one of log(y) at a dropped element does no harm.
__device__ __forceinline__ float weigh(float y, float cotangent) { return y == 0 ? 0.f : y * cotangent; }

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) softmax_backward(const Launch<BackwardParams> launch) {
  constexpr int kSize = Vector<T>::kSize, kY = 0, kDy = 1;
  const BackwardParams& params = launch.params;
  const Plan& plan = launch.plan;
  const Share<T, 2> share(params.rows, plan, params.y, params.d_y);
  const T lone_y[] = {share.load_lone(kY, 0), share.load_lone(kY, 1)};
  const T lone_d_y[] = {share.load_lone(kDy, 0), share.load_lone(kDy, 1)};

  // The last batch stays in registers.
  Vector<T> packed_y[kVectors], packed_d_y[kVectors];
  float dot = 0;
#pragma unroll 1
  for (int batch = 0; batch < plan.batches; ++batch) {
    share.await(batch);
    share.load(kY, batch, packed_y), share.load(kDy, batch, packed_d_y);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float y[kSize], d_y[kSize];
      packed_y[i].to(y), packed_d_y[i].to(d_y);
#pragma unroll
      for (int j = 0; j < kSize; ++j) dot += weigh(y[j], d_y[j]);
    }
  }
  dot += weigh(lone_y[0], lone_d_y[0]) + weigh(lone_y[1], lone_d_y[1]);

  if (launch.phase == Phase::kFinish) {
    dot = 0;
    for (int part = share.rank; part < params.rows.parts; part += plan.team) dot += *share.partials(params.rows, part);
  }
  dot = thread_group_sum(dot, plan.team, team_scratch());
  if (launch.phase == Phase::kPartials) {
    if (share.rank == 0 && !share.idle) *share.partials(params.rows, share.part) = dot;
    return;
  }

#pragma unroll
  for (int edge = 0; edge < kEdges; ++edge) {
    share.store_lone(params.d_x, edge, params.scale * weigh(lone_y[edge], static_cast<float>(lone_d_y[edge]) - dot));
  }
#pragma unroll 1
  for (int batch = plan.batches - 1;; --batch) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float y[kSize], d_y[kSize], d_x[kSize];
      packed_y[i].to(y), packed_d_y[i].to(d_y);
#pragma unroll
      for (int j = 0; j < kSize; ++j) d_x[j] = params.scale * weigh(y[j], d_y[j] - dot);
      share.store(params.d_x, batch, i, d_x);
    }
    if (batch == 0) break;
    share.load(kY, batch - 1, packed_y), share.load(kDy, batch - 1, packed_d_y);
  }
}

}  // namespace

void backward(const BackwardParams& params, const Device& device) {
  dispatch(params.rows.dtype, [&]<typename T>(T) { launch_rows<T, 2>(softmax_backward<T>, params, device); });
}

}  // namespace jax_ssm::softmax
