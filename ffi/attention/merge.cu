// Merges the partial results of the rows that several splits shared. The order of the sum depends only on the rows'
// lengths, so every run gives the same bits.
//
// Grid: one block for each query of each split that may have begun such a row.
//
// Warps: four, all alike. kLanes lanes hold one head, eight features each, and each such set of lanes sums some of the
// parts.
//
// Shared memory: one Partial for each thread, which the first kLanes threads add up.
#include "attention/inputs.cuh"
#include "attention/partial.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 5;  // parts that a thread has in flight

struct MergeParams {
  Params p;
  Divisor by_queries, by_heads;
};

template <int kLanes>
__global__ void __launch_bounds__(kThreads) attention_merge_splits(const __grid_constant__ MergeParams params) {
  const Params& p = params.p;
  const int split = blockIdx.x / params.by_queries, query = blockIdx.x - split * p.tokens * p.heads();
  const int2 shared = p.rows == 1 ? int2{0, p.partials.splits} : p.partials.rows[split];
  const Span row(p, shared.x);
  const int parts = shared.y, feature = threadIdx.x % kLanes * kFeatures;
  if (parts == 0 || query >= row.size * p.heads()) return;

  Partial sum;
#pragma unroll 1
  for (int first = threadIdx.x / kLanes; first < parts && feature < p.head_size; first += kBatch * kThreads / kLanes) {
    sum = Partial::sum_of<1 + kBatch>([&](int i) {
      const int part = first + i * kThreads / kLanes;
      if (i == kBatch) return sum;
      return part < parts ? read_partial(p, 2 * (split + part) + (part == 0), query, feature) : Partial{};
    });
  }

  Partial* of_threads = reinterpret_cast<Partial*>(shared_memory());
  of_threads[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kLanes || feature >= p.head_size) return;
  sum = Partial::sum_of<kThreads / kLanes>([&](int i) { return of_threads[i * kLanes + threadIdx.x]; });
  const int head = query - query / params.by_heads * p.heads();
  const Features out = output_of(p, sum, head, cache_group(p, head / p.by_heads_per_group));
  store_features<false>(out, p.out, p.out_dtype, output_offset(p, row, query, feature));
}

}  // namespace

void merge_splits(const Params& p, const Device& device) {
  if (p.partials.splits == 0 || p.partials.clustered) return;
  const int queries = p.tokens * p.heads(), lanes = lanes_per_head(p.head_size);
  const int64_t beginners = p.rows == 1 ? 1 : p.partials.splits - 1;  // the last split leaves no row to another
  launch(lanes == 8    ? attention_merge_splits<8>
         : lanes == 16 ? attention_merge_splits<16>
                       : attention_merge_splits<32>,
         {beginners * queries, kThreads, kThreads * sizeof(Partial)}, device, MergeParams{p, queries, p.heads()});
}

}  // namespace jax_ssm::attention
