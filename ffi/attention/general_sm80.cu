// The kernel that can serve every call, with mma.sync, after Dao, "FlashAttention-2". It runs on every supported card,
// and converts any type of cache to the type that it multiplies as it loads it.
//
// Grid: one block for each split, group and tile of queries. A split takes an equal part of all the rows' keys
// (schedule.cuh).
//
// Warps: four, or two for wide float32 heads, all alike. Each owns 16 queries and their accumulator, and copies its
// share of every tile of keys and values.
//
// Shared memory: two or three stages, each with a tile of keys and one of values, and the queries. The epilogue reuses
// it for the accumulators.
#include <algorithm>

#include "attention/inputs.cuh"
#include "attention/panel.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

template <typename Compute, int kSize, int kWarpCount, int kFragmentsOfKeys, int kDepth = 3>
struct Shape {
  using T = Compute;
  static constexpr int kHeadSize = kSize, kStages = kDepth, kWarps = kWarpCount, kKeyFragments = kFragmentsOfKeys;
  static constexpr int kThreads = 32 * kWarps, kQueries = 16 * kWarps, kKeys = 16 * kKeyFragments;
  static constexpr int kLanes = kHeadSize / kFeatures;

  // 16-bit queries are held in registers, and only pass through the last stage on their way there. Float32 queries stay
  // in shared memory, after the stages.
  static constexpr bool kHoldsQueries = sizeof(T) == 2;
  static constexpr int kPanelBytes = kKeys * kHeadSize * sizeof(T), kStageBytes = 2 * kPanelBytes;
  static constexpr int kQueryOffset = (kStages - kHoldsQueries) * kStageBytes;
  static constexpr int kSharedBytes =
      std::max<int>({kStages * kStageBytes, kQueryOffset + kQueries * kHeadSize * int{sizeof(T)},
                     kQueries * int{sizeof(SharedAccumulator<kHeadSize>)}});
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// One block's work on one row.
template <typename S>
class RowPass {
  using T = typename S::T;
  using Cells = Panel<T, S::kHeadSize>;
  static constexpr int kFeatureFragments = S::kHeadSize / 16;

 public:
  __device__ __forceinline__ RowPass(const Params& p, const Row& row, int group, int first_query, Range keys)
      : p(p), row(row), group(group), first_query(first_query), keys(keys), stored_group(cache_group(p, group)) {}

  __device__ __forceinline__ void run(int slot) {
    const int tiles = ceil_div(uint32_t(keys.size()), S::kKeys);
    const int warp_query = first_query + 16 * warp();
    Softmax softmax(p, row, group, warp_query, keys);
    Fragment<float> accumulator[kFeatureFragments] = {};
    const bool active = softmax.any_active();

    if (tiles > 0 && (!p.head_mask || __syncthreads_or(active))) {
#pragma unroll 1
      for (int tile = 0; tile < S::kStages - 1; ++tile) fetch(tile, tile);
      read_queries();
      __syncthreads();
      Fragment<T> query_fragments[S::kHoldsQueries ? kFeatureFragments : 1];
      const auto query_fragment = [&](int k) { return queries().fragment(warp_query - first_query, k); };
#pragma unroll
      for (int k = 0; k < S::kHoldsQueries * kFeatureFragments; ++k) query_fragments[k] = query_fragment(k);

      for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == S::kStages ? 0 : stage + 1) {
        ptx::wait_copies<S::kStages - 2>();
        const bool has_options = __syncthreads_or(saw_invalid_page) || p.mask || p.bias || p.weights;
        fetch(tile + S::kStages - 1, stage == 0 ? S::kStages - 1 : stage - 1);
        if (!active) continue;

        Fragment<float> scores[S::kKeyFragments] = {};
#pragma unroll
        for (int n = 0; n < S::kKeyFragments; ++n) {
          panel(stage, kKey)
              .template for_each_key_fragment<T>(16 * n, p.head_size, [&](int k, const Fragment<T>& fragment) {
                mma(scores[n], S::kHoldsQueries ? query_fragments[S::kHoldsQueries * k] : query_fragment(k), fragment);
              });
        }

        const int first = tile * S::kKeys;
        uint32_t keep[2 * S::kKeyFragments];
#pragma unroll
        for (uint32_t& both : keep) both = ~0u;
        softmax.template to_logits<sizeof(T) == 4>(p, scores, first);
        softmax.mask(scores, first);
        if (has_options) apply_options(scores, keep, softmax, warp_query, first);
        const float2 correction = softmax.exponentiate(scores);
        if (__any_sync(~0u, correction.x != 1.f || correction.y != 1.f)) scale_rows(accumulator, correction);

#pragma unroll
        for (int n = 0; n < S::kKeyFragments; ++n) {
          const Fragment<T> weights = round_fragment<T>(scores[n]);
          panel(stage, kValue)
              .template for_each_value_fragment<T>(
                  16 * n, p.head_size, keep + 2 * n,
                  [&](int k, const Fragment<T>& fragment) { mma(accumulator[k], weights, fragment); });
        }
      }
      __syncthreads();
    }
    softmax.reduce_totals();
    epilogue(accumulator, softmax, slot);
  }

 private:
  __device__ __forceinline__ static int warp() { return threadIdx.x / 32; }
  __device__ __forceinline__ static Panel<T, S::kHeadSize> queries() { return {shared_memory() + S::kQueryOffset}; }
  __device__ __forceinline__ static Cells panel(int stage, int name) {
    return {shared_memory() + stage * S::kStageBytes + name * S::kPanelBytes};
  }

  __device__ __forceinline__ void read_queries() const {
    constexpr int kAtOnce = S::kThreads / S::kLanes;
    const int feature = threadIdx.x % S::kLanes * kFeatures;
    const int real = min(S::kQueries, row.count * p.heads_per_group - first_query);
#pragma unroll 1
    for (int first = 0; first < real; first += kAtOnce) {
      const int number = first + threadIdx.x / S::kLanes;
      const Query query(p, group, first_query + min(number, real - 1));
      Rotation<false> rotation(p.rope, feature, position_of(p, row, query.token));
      rotation.evaluate();
      const Features x =
          read_input(p, kQuery, row, {query.token, query.head, feature}, rotation, feature < p.head_size);
      if (number < real) queries().store(x, number, feature);
    }
    for (int number = real + threadIdx.x / S::kLanes; number < S::kQueries; number += kAtOnce) {
      queries().store({}, number, feature);
    }
  }

  // Starts to copy a tile of keys and values into a stage. Missing keys and features become zeros. Each lane looks up
  // one key's cell, and passes it to the others by a shuffle.
  __device__ __forceinline__ void fetch(int tile, int stage) {
    constexpr int kWarpKeys = S::kKeys / S::kWarps;
    const int left = keys.size() - tile * S::kKeys, first = warp() * kWarpKeys;
    if (left > 0) {
      const int key = first + lane_id() % kWarpKeys;
      const int own = key < left ? row.locate(p, keys.low + tile * S::kKeys + key) : kNoCell;
      saw_invalid_page |= key < left && own == kNoCell;
      if (p.cache.dtype == (sizeof(T) == 4 ? DType::kFloat32 : p.inputs[kQuery].dtype)) {
        copy<kWarpKeys>(own, first, stage);
      } else {
        convert<kWarpKeys>(own, first, stage);
      }
    }
    ptx::commit_copies();
  }

  template <int kWarpKeys>
  __device__ __forceinline__ void copy(int own, int first, int stage) const {
    constexpr int kCellBytes = sizeof(T);
#pragma unroll
    for (int i = 0; i < kWarpKeys * Cells::kVectors; i += 32) {
      const int key = (i + lane_id()) / Cells::kVectors, vector = (i + lane_id()) % Cells::kVectors;
      const int cell = __shfl_sync(~0u, own, key);
      const bool valid = cell != kNoCell && 16 * vector < p.head_size * kCellBytes;
      const int64_t offset = valid ? cell_offset(p, cell, stored_group) * kCellBytes + 16 * vector : 0;
#pragma unroll
      for (int name : {kKey, kValue}) {
        ptx::copy_async(panel(stage, name).vector(first + key, vector), cell_array(p, name, cell) + offset, valid);
      }
    }
  }

  template <int kWarpKeys>
  __device__ __forceinline__ void convert(int own, int first, int stage) const {
#pragma unroll 1
    for (int i = lane_id(); i < 2 * kWarpKeys * S::kLanes; i += 32) {
      const int name = i / (kWarpKeys * S::kLanes), key = i / S::kLanes % kWarpKeys,
                feature = i % S::kLanes * kFeatures;
      const int cell = __shfl_sync(~0u, own, key);
      Features x = {};
      if (cell != kNoCell && feature < p.head_size) {
        x = load_features(cell_array(p, name, cell), p.cache.dtype, cell_offset(p, cell, stored_group) + feature);
      }
      panel(stage, name).store(x, first + key, feature);
    }
  }

  // Applies the options that touch memory for each score: the mask, the bias, pages outside the pool and the returned
  // weights. It clears `keep` for a key that none of the warp's queries sees. Its value is then read as zeros, because
  // a weight of 0 would not cancel a NaN.
  __device__ __forceinline__ void apply_options(Fragment<float> (&scores)[S::kKeyFragments],
                                                uint32_t (&keep)[2 * S::kKeyFragments], const Softmax& softmax,
                                                int warp_query, int first) const {
    float logits[8 * S::kKeyFragments];  // in local memory, so that the loop below need not be unrolled
    uint32_t inside = 0, used = 0;
    int count = 0;
    for_each_score(scores, [&](float& score, int i, int key) {
      inside |= uint32_t{softmax.sees(i, first + key)} << count;
      logits[count++] = score;
    });
    const Query upper(p, group, warp_query + fragment_row(0)), lower(p, group, warp_query + fragment_row(1));
#pragma unroll 1
    for (; inside; inside &= inside - 1) {
      const int n = __ffs(inside) - 1, index = keys.low + first + fragment_column(n / 4) + n % 2;
      const int token = n & 2 ? lower.token : upper.token, head = n & 2 ? lower.head : upper.head;
      const int cell = Row::own_cell(p, index);
      const bool seen = !p.mask || p.mask.flag(row.id, head, token, cell);
      float logit = logits[n] + (p.bias ? to_base_2(p.bias.number(row.id, head, token, cell)) : 0.f);
      if (p.cache.table && row.locate(p, index) == kNoCell) logit = not_a_number();
      logits[n] = logit = seen ? logit : -INFINITY;
      used |= uint32_t{seen} << (n & ~2);
      if (p.weights)
        p.weights[int64_t{(row.id * p.heads() + head) * p.tokens + token} * p.cache.capacity + cell] = logit;
    }
    count = 0;
    for_each_score(scores, [&](float& score, int, int) { score = logits[count++]; });
    // The lanes of one column hold different queries. Each half of keep[j] stands for one key of a pair.
#pragma unroll
    for (int step = 4; step < 32; step *= 2) used |= __shfl_xor_sync(~0u, used, step);
#pragma unroll
    for (int j = 0; j < 2 * S::kKeyFragments; ++j)
      keep[j] = (used >> 4 * j & 1) * 0xffffu | (used >> 4 * j & 2) * 0x7fff8000u;
  }

  // Writes the output, or a partial result if other splits have keys of this row. The accumulators go through shared
  // memory, so that each thread stores neighbouring features.
  __device__ __forceinline__ void epilogue(const Fragment<float> (&accumulator)[kFeatureFragments],
                                           const Softmax& softmax, int slot) const {
    auto* shared_sums = reinterpret_cast<SharedAccumulator<S::kHeadSize>*>(shared_memory());
    store_accumulator<false>(accumulator, softmax, shared_sums + 16 * warp(), 16);
    __syncthreads();

    const int feature = threadIdx.x % S::kLanes * kFeatures, count = min(S::kQueries, row.queries(p) - first_query);
#pragma unroll 1
    for (int number = threadIdx.x / S::kLanes; number < count && feature < p.head_size;
         number += S::kThreads / S::kLanes) {
      Partial part = shared_sums[number].part(feature);
      const Query query(p, group, first_query + number);
      part.total = final_total(p, row, query.token, query.head, part.total);
      if (slot < 0) {
        store_features<false>(output_of(p, part, query.head, stored_group), p.out, p.out_dtype,
                              output_offset(p, row, query.token * p.heads() + query.head, feature));
      } else {
        write_partial(p, part, slot, query.token * p.heads() + query.head, feature);
      }
    }
    __syncthreads();
  }

  const Params& p;
  const Row row;
  const int group, first_query;
  const Range keys;
  const int stored_group;
  bool saw_invalid_page = false;
};

// The blocks of a split have consecutive indices, so that they read neighbouring memory at about the same time. The
// tiles of queries that see most keys start first.
template <typename S>
__global__ void __launch_bounds__(S::kThreads) attention_general_sm80(const __grid_constant__ Params p) {
  const int place = blockIdx.x / p.by_groups, group = blockIdx.x - place * p.groups;
  const auto [split, tile] = find_query_tile(p, place, S::kQueries);
  if (p.packing.tile_ends && split == p.rows) return;
  const int first_query = tile * S::kQueries;
  const int first_token = first_query / p.heads_per_group,
            last_token = (first_query + S::kQueries - 1) / p.heads_per_group;

  Scheduler<S::kKeys> scheduler(p, split);
  while (!scheduler.done()) {
    const Row row(p, scheduler.row());
    const KeyRange range = scheduler.take(p, row);
    if (row.size)
      RowPass<S>(p, row, group, first_query, range.keys & row.seen(p, first_token, last_token)).run(range.slot);
  }
  if (p.partials.splits && group == 0 && tile == 0 && threadIdx.x == 0) p.partials.rows[split] = scheduler.begun();
}

template <typename S>
AttentionKernel kernel_of() {
  const auto start = [](const Params& p, const Device& device) {
    const int64_t splits = p.partials.splits;
    const int64_t tiles = splits ? splits * ceil_div(p.queries(), S::kQueries) : p.query_tiles(S::kQueries);
    launch(attention_general_sm80<S>, {tiles * p.groups, S::kThreads, S::kSharedBytes}, device, p);
  };
  return {start, {S::kQueries, S::kKeys}};
}

template <typename T>
AttentionKernel of_16_bits(const Params& p) {
  if (p.head_size <= 64) return kernel_of<Shape<T, 64, 4, 4>>();
  return p.head_size <= 128 ? kernel_of<Shape<T, 128, 4, 4>>() : kernel_of<Shape<T, 256, 4, 2>>();
}

}  // namespace

AttentionKernel general_kernel(const Params& p) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (p.needs_float32()) {
    return p.head_size <= 128 ? kernel_of<Shape<float, 128, 4, 1>>() : kernel_of<Shape<float, 256, 2, 1, 2>>();
  }
  return dtype == DType::kBfloat16 ? of_16_bits<bfloat16>(p) : of_16_bits<float16>(p);
}

}  // namespace jax_ssm::attention
