// Turns the logits that the general kernel has written to `weights` into probabilities.
//
// Grid: one block for each row, head and token. Its four warps stride over the cells three times, for the maximum, the
// total and the result. Shared memory holds only the warps' parts of those reductions.
#include "attention/partial.cuh"
#include "common/launch.cuh"
#include "common/thread_group.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 128;

// Only the cells that the query can see hold logits. The others are uninitialised, and get 0.
__global__ void __launch_bounds__(kThreads) attention_normalize_weights(const __grid_constant__ Params p) {
  const int token = blockIdx.x % p.tokens, head = blockIdx.x / p.tokens % p.heads(), cells = p.cache.capacity;
  const Row row(p, blockIdx.x / p.tokens / p.heads());
  const Range seen = row.attends(p, token, head) && !row.overruns(p, token) ? row.seen(p, token, token) : Range{};
  const int first = Row::own_cell(p, seen.low);
  float* weights = p.weights + int64_t{blockIdx.x} * cells;
  const auto logit = [&](int cell) {
    const int distance = cell >= first || !p.cache.ring ? cell - first : cell - first + cells;
    return distance >= 0 && distance < seen.size() ? weights[cell] : -INFINITY;
  };

  const float sink = p.sinks ? to_base_2(p.sinks[head]) : -INFINITY;
  float max_logit = sink, total = 0.f;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) max_logit = fmaxf(max_logit, logit(cell));
  max_logit = baseline(thread_group_max(max_logit, kThreads));
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) total += ptx::exp2(logit(cell) - max_logit);
  total = final_total(p, row, token, head, thread_group_sum(total, kThreads) + ptx::exp2(sink - max_logit));
  const float factor = total == 0.f ? 0.f : 1.f / total;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads)
    weights[cell] = ptx::exp2(logit(cell) - max_logit) * factor;
}

}  // namespace

void normalize_weights(const Params& p, const Device& device) {
  launch(attention_normalize_weights, {p.rows * p.heads() * p.tokens, kThreads}, device, p);
}

}  // namespace jax_ssm::attention
