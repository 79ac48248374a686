// The kernel that serves every call: a block streams tiles of one group's keys and values past a tile of its queries,
// on mma.sync (Dao, "FlashAttention-2"). It converts any cache to the type of the products as it loads it.
#include <algorithm>

#include "attention/inputs.cuh"
#include "attention/panel.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

template <typename Compute, int kSize, int kWarpCount, int kBlocksOfKeys, int kDepth = 3>
struct Shape {
  using T = Compute;
  static constexpr int kHeadSize = kSize, kStages = kDepth, kWarps = kWarpCount, kKeyBlocks = kBlocksOfKeys;
  static constexpr int kThreads = 32 * kWarps, kQueries = 16 * kWarps, kKeys = 16 * kKeyBlocks;
  static constexpr int kLanes = kHeadSize / kFeatures;

  // 16-bit queries pass through the last stage into registers. Float32 ones stay, after the stages.
  static constexpr bool kHoldsQueries = sizeof(T) == 2;
  static constexpr int kPanelBytes = kKeys * kHeadSize * sizeof(T), kStageBytes = 2 * kPanelBytes;
  static constexpr int kQueryOffset = (kStages - kHoldsQueries) * kStageBytes;
  static constexpr int kSharedBytes =
      std::max<int>({kStages * kStageBytes, kQueryOffset + kQueries * kHeadSize * int{sizeof(T)},
                     kQueries * int{sizeof(SharedSums<kHeadSize>)}});
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// One block's work on one row.
template <typename S>
class Pass {
  using T = typename S::T;
  using Cells = Panel<T, S::kHeadSize>;
  static constexpr int kFeatureBlocks = S::kHeadSize / 16;

 public:
  __device__ __forceinline__ Pass(const Params& p, const Row& row, int group, int first_query, Range keys)
      : p(p), row(row), group(group), first_query(first_query), keys(keys), stored_group(cache_group(p, group)) {}

  __device__ __forceinline__ void run(int slot) {
    const int tiles = ceil_div(uint32_t(keys.size()), S::kKeys);
    const int warp_query = first_query + 16 * warp();
    Softmax softmax(p, row, group, warp_query, keys);
    Fragment<float> sums[kFeatureBlocks] = {};
    const bool active = softmax.any_active();

    if (tiles > 0 && (!p.head_mask || __syncthreads_or(active))) {
#pragma unroll 1
      for (int tile = 0; tile < S::kStages - 1; ++tile) fetch(tile, tile);
      read_queries();
      __syncthreads();
      Fragment<T> held[S::kHoldsQueries ? kFeatureBlocks : 1];
      const auto query_block = [&](int k) { return queries().block(warp_query - first_query, k); };
#pragma unroll
      for (int k = 0; k < S::kHoldsQueries * kFeatureBlocks; ++k) held[k] = query_block(k);

      for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == S::kStages ? 0 : stage + 1) {
        ptx::wait_copies<S::kStages - 2>();
        const bool careful = __syncthreads_or(met_lost_page) || p.mask || p.bias || p.weights;
        fetch(tile + S::kStages - 1, stage == 0 ? S::kStages - 1 : stage - 1);
        if (!active) continue;

        Fragment<float> scores[S::kKeyBlocks] = {};
#pragma unroll
        for (int n = 0; n < S::kKeyBlocks; ++n) {
          panel(stage, kKey).template for_each_key_block<T>(16 * n, p.head_size, [&](int k, const Fragment<T>& block) {
            mma(scores[n], S::kHoldsQueries ? held[S::kHoldsQueries * k] : query_block(k), block);
          });
        }

        const int first = tile * S::kKeys;
        uint32_t keep[2 * S::kKeyBlocks];
#pragma unroll
        for (uint32_t& both : keep) both = ~0u;
        softmax.template shape<sizeof(T) == 4>(p, scores, first);
        softmax.limit(scores, first);
        if (careful) adjust(scores, keep, softmax, warp_query, first);
        const float2 shrink = softmax.weigh(scores);
        if (__any_sync(~0u, shrink.x != 1.f || shrink.y != 1.f)) scale_rows(sums, shrink);

#pragma unroll
        for (int n = 0; n < S::kKeyBlocks; ++n) {
          const Fragment<T> weights = round_fragment<T>(scores[n]);
          panel(stage, kValue)
              .template for_each_value_block<T>(16 * n, p.head_size, keep + 2 * n,
                                                [&](int k, const Fragment<T>& block) { mma(sums[k], weights, block); });
        }
      }
      __syncthreads();
    }
    softmax.close();
    write(sums, softmax, slot);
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
      Turns<false> turns(p.rope, feature, position_of(p, row, query.token));
      turns.settle();
      const Features x =
          read_input(p, kQuery, row.id, {query.token, query.head, feature}, turns, feature < p.head_size);
      if (number < real) queries().store(x, number, feature);
    }
    for (int number = real + threadIdx.x / S::kLanes; number < S::kQueries; number += kAtOnce) {
      queries().store({}, number, feature);
    }
  }

  // Starts to bring a tile into a stage, with zeros for the keys and features that there are not. Each lane finds one
  // key's cell, for the whole warp.
  __device__ __forceinline__ void fetch(int tile, int stage) {
    constexpr int kRun = S::kKeys / S::kWarps;
    const int left = keys.size() - tile * S::kKeys, first = warp() * kRun;
    if (left > 0) {
      const int key = first + lane_id() % kRun;
      const int own = key < left ? row.locate(p, keys.low + tile * S::kKeys + key) : kNoCell;
      met_lost_page |= key < left && own == kNoCell;
      if (p.cache.dtype == (sizeof(T) == 4 ? DType::kFloat32 : p.inputs[kQuery].dtype)) {
        copy<kRun>(own, first, stage);
      } else {
        convert<kRun>(own, first, stage);
      }
    }
    ptx::commit_copies();
  }

  template <int kRun>
  __device__ __forceinline__ void copy(int own, int first, int stage) const {
    constexpr int kCellBytes = sizeof(T);
#pragma unroll
    for (int i = 0; i < kRun * Cells::kVectors; i += 32) {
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

  template <int kRun>
  __device__ __forceinline__ void convert(int own, int first, int stage) const {
#pragma unroll 1
    for (int i = lane_id(); i < 2 * kRun * S::kLanes; i += 32) {
      const int name = i / (kRun * S::kLanes), key = i / S::kLanes % kRun, feature = i % S::kLanes * kFeatures;
      const int cell = __shfl_sync(~0u, own, key);
      Features x = {};
      if (cell != kNoCell && feature < p.head_size) {
        x = load_features(cell_array(p, name, cell), p.cache.dtype, cell_offset(p, cell, stored_group) + feature);
      }
      panel(stage, name).store(x, first + key, feature);
    }
  }

  // The options that touch memory for each score. A key that the mask hides from all the warp's queries is not kept,
  // since a weight of 0 would not stop a NaN in its value.
  __device__ __forceinline__ void adjust(Fragment<float> (&scores)[S::kKeyBlocks], uint32_t (&keep)[2 * S::kKeyBlocks],
                                         const Softmax& softmax, int warp_query, int first) const {
    float logits[8 * S::kKeyBlocks];  // in local memory, so that the loop is short to compile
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
#pragma unroll
    for (int step = 4; step < 32; step *= 2) used |= __shfl_xor_sync(~0u, used, step);
#pragma unroll
    for (int j = 0; j < 2 * S::kKeyBlocks; ++j)
      keep[j] = (used >> 4 * j & 1) * 0xffffu | (used >> 4 * j & 2) * 0x7fff8000u;
  }

  // Writes the result, or the team's part of it, through shared memory.
  __device__ __forceinline__ void write(const Fragment<float> (&sums)[kFeatureBlocks], const Softmax& softmax,
                                        int slot) const {
    auto* shared_sums = reinterpret_cast<SharedSums<S::kHeadSize>*>(shared_memory());
    share_sums<false>(sums, softmax, shared_sums + 16 * warp(), 16);
    __syncthreads();

    const int feature = threadIdx.x % S::kLanes * kFeatures, count = min(S::kQueries, p.queries() - first_query);
#pragma unroll 1
    for (int number = threadIdx.x / S::kLanes; number < count && feature < p.head_size;
         number += S::kThreads / S::kLanes) {
      Partial part = shared_sums[number].part(feature);
      const Query query(p, group, first_query + number);
      part.total = final_total(p, row, query.token, query.head, part.total);
      if (slot < 0) {
        store_features<false>(output_of(p, part, query.head, stored_group), p.out, p.out_dtype,
                              output_offset(p, row.id, query.token * p.heads() + query.head, feature));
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
  bool met_lost_page = false;
};

// A team's blocks are neighbours, so that they read neighbouring memory at about the same time. The tiles of queries
// that see most come first.
template <typename S>
__global__ void __launch_bounds__(S::kThreads) attend(const __grid_constant__ Params p) {
  const int query_tiles = ceil_div(p.queries(), S::kQueries), width = query_tiles * p.groups;
  const int team = blockIdx.x / width, member = blockIdx.x % width;
  const int group = member % p.groups, first_query = (query_tiles - 1 - member / p.groups) * S::kQueries;
  const int first_token = first_query / p.heads_per_group,
            last_token = (first_query + S::kQueries - 1) / p.heads_per_group;

  Schedule<S::kKeys> schedule(p, team);
  while (!schedule.done()) {
    const Row row(p, schedule.row());
    const Share share = schedule.take(p, row);
    Pass<S>(p, row, group, first_query, share.keys & row.seen(p, first_token, last_token)).run(share.slot);
  }
  if (p.partials.teams && member == 0 && threadIdx.x == 0) p.partials.rows[team] = schedule.begun();
}

template <typename S>
Attender attender() {
  const auto start = [](const Params& p, const Device& device) {
    const int64_t teams = p.partials.teams ? p.partials.teams : p.rows;
    launch(attend<S>, {teams * p.groups * ceil_div(p.queries(), S::kQueries), S::kThreads, S::kSharedBytes}, device, p);
  };
  return {start, {S::kQueries, S::kKeys}};
}

template <typename T>
Attender of_16_bits(const Params& p) {
  if (p.head_size <= 64) return attender<Shape<T, 64, 4, 4>>();
  return p.head_size <= 128 ? attender<Shape<T, 128, 4, 4>>() : attender<Shape<T, 256, 4, 2>>();
}

}  // namespace

Attender general_kernel(const Params& p) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (p.needs_float32()) {
    return p.head_size <= 128 ? attender<Shape<float, 128, 4, 1>>() : attender<Shape<float, 256, 2, 1, 2>>();
  }
  return dtype == DType::kBfloat16 ? of_16_bits<bfloat16>(p) : of_16_bits<float16>(p);
}

}  // namespace jax_ssm::attention
