// What follows attending: the weights, the rows that teams shared, and the new lengths.
#include "attention/inputs.cuh"
#include "attention/partial.cuh"
#include "common/launch.cuh"
#include "common/team.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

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

  const float sink = p.sinks ? kLog2E * p.sinks[head] : -INFINITY;
  float top = sink, total = 0.f;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) top = fmaxf(top, logit(cell));
  top = baseline(team_max(top, kThreads));
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) total += ptx::exp2(logit(cell) - top);
  total = final_total(p, row, token, head, team_sum(total, kThreads) + ptx::exp2(sink - top));
  const float factor = total == 0.f ? 0.f : 1.f / total;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads)
    weights[cell] = ptx::exp2(logit(cell) - top) * factor;
}

// Adds up one query's parts, in an order that the lengths alone decide.
__device__ __forceinline__ void merge(const Params& p, int team, int query) {
  constexpr int kBatch = 5;  // parts that a thread has in flight
  const int2 shared = p.partials.rows[team];
  const int row = shared.x, parts = shared.y;
  if (parts == 0) return;
  const int lanes = lanes_per_head(p.head_size), stride = kThreads / lanes, lane = threadIdx.x % 32;
  const int feature = threadIdx.x % lanes * kFeatures;

  Partial sum;
  for (int first = threadIdx.x / lanes; first < parts && feature < p.head_size; first += kBatch * stride) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * stride;
      if (part < parts) batch[i] = read_partial(p, 2 * (team + part) + (part == 0), query, feature);
    }
#pragma unroll
    for (const Partial& part : batch) sum.add(part);
  }
  for (int step = lanes; step < 32; step *= 2) {
    const auto theirs = [&](float x) { return __shfl_xor_sync(~0u, x, step); };
    sum.add({theirs(sum.top), theirs(sum.total), Features::of([&](int i) { return theirs(sum.sums.at[i]); })});
  }

  Partial* of_warps = reinterpret_cast<Partial*>(shared_memory());
  of_warps[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= lanes || feature >= p.head_size) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum.add(of_warps[32 * warp + lane]);
  const int head = query % p.heads();
  write_output(p, sum, row, query, head, cache_group(p, head / p.heads_per_group), feature);
}

// The last team leaves no row to another, and a lone row is begun by the first.
__host__ __device__ int merging_blocks(const Params& p) {
  return p.partials.teams == 0 ? 0 : (p.rows == 1 ? 1 : p.partials.teams - 1) * p.tokens * p.heads();
}

__global__ void __launch_bounds__(kThreads) merge_and_count(const __grid_constant__ Params p) {
  const int beyond = blockIdx.x - merging_blocks(p);
  if (beyond < 0) return merge(p, blockIdx.x / (p.tokens * p.heads()), blockIdx.x % (p.tokens * p.heads()));
  const uint32_t id = beyond * kThreads + threadIdx.x;
  if (id >= p.rows) return;
  const Row row(p, id);
  p.total[id] = row.past + row.count;
}

}  // namespace

void normalize_weights(const Params& p, const Device& device) {
  launch(normalize, {p.rows * p.heads() * p.tokens, kThreads}, device, p);
}

void finish(const Params& p, const Device& device) {
  const int64_t blocks = merging_blocks(p) + (p.total ? ceil_div(int64_t{p.rows}, kThreads) : 0);
  launch(merge_and_count, {blocks, kThreads, kThreads * sizeof(Partial)}, device, p);
}

}  // namespace jax_ssm::attention
