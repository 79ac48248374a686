// Turns the logits that the general kernel has written into probabilities.
#include "attention/partial.cuh"
#include "common/launch.cuh"
#include "common/thread_group.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 128;

// A block for each row, head and token. Only the cells in the query's range hold logits.
__global__ void __launch_bounds__(kThreads) normalize(const __grid_constant__ Params p) {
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
  float top = sink, total = 0.f;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) top = fmaxf(top, logit(cell));
  top = baseline(thread_group_max(top, kThreads));
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) total += ptx::exp2(logit(cell) - top);
  total = final_total(p, row, token, head, thread_group_sum(total, kThreads) + ptx::exp2(sink - top));
  const float factor = total == 0.f ? 0.f : 1.f / total;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads)
    weights[cell] = ptx::exp2(logit(cell) - top) * factor;
}

}  // namespace

void normalize_weights(const Params& p, const Device& device) {
  launch(normalize, {p.rows * p.heads() * p.tokens, kThreads}, device, p);
}

}  // namespace jax_ssm::attention
