// The portable kernel: a block streams tiles of one group's keys and values past a tile of its queries, on mma.sync
// (Dao, "FlashAttention-2"). Its warps divide the keys when decoding, and otherwise the queries.
#pragma once

#include <algorithm>

#include "attention/inputs.cuh"
#include "attention/panel.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {

// Products are of `Compute`, and shared memory holds `Stored` cells: the same, or bytes.
template <typename Compute, typename Stored, int kSize, int kWarpsOfQueries, int kWarpsOfKeys, int kBlocksOfKeys,
          int kDepth = 3>
struct Shape {
  using T = Compute;
  using Cell = Stored;
  static constexpr int kHeadSize = kSize, kStages = kDepth;
  static constexpr int kQueryWarps = kWarpsOfQueries, kKeyWarps = kWarpsOfKeys, kWarps = kQueryWarps * kKeyWarps;
  static constexpr int kKeyBlocks = kBlocksOfKeys;  // of 16 keys, that a warp takes from each tile
  static constexpr int kThreads = 32 * kWarps, kQueries = 16 * kQueryWarps, kKeys = 16 * kKeyBlocks * kKeyWarps;
  static constexpr int kLanes = kHeadSize / kFeatures;
  static constexpr bool kBytes = sizeof(Cell) == 1;
  static constexpr bool kConverts = kQueryWarps > 1;  // whether the cache may have any type

  // 16-bit queries pass through the last stage into registers. Float32 ones stay, after the stages.
  static constexpr bool kHoldsQueries = sizeof(T) == 2;
  static constexpr int kPanelBytes = kKeys * kHeadSize * sizeof(Cell), kStageBytes = 2 * kPanelBytes;
  static constexpr int kQueryOffset = (kStages - kHoldsQueries) * kStageBytes;
  static constexpr int kSumStride = kHeadSize + 8;  // floats a query and warp, with its top and total after the sums
  static constexpr int kSharedBytes = std::max<int>(
      {kStages * kStageBytes, kQueryOffset + kQueries * kHeadSize * int{sizeof(T)}, 16 * kWarps * kSumStride * 4});
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// One block's work on one row.
template <typename S>
class Pass {
  using T = typename S::T;
  using Cells = Panel<typename S::Cell, S::kHeadSize>;
  static constexpr int kFeatureBlocks = S::kHeadSize / 16;

 public:
  __device__ __forceinline__ Pass(const Params& p, const Row& row, int group, int first_query, Range keys)
      : p(p), row(row), group(group), first_query(first_query), keys(keys), stored_group(cache_group(p, group)) {}

  __device__ __forceinline__ void run(int slot) {
    const int tiles = ceil_div(uint32_t(keys.size()), S::kKeys);
    const int warp_query = first_query + 16 * (warp() / S::kKeyWarps),
              warp_key = 16 * S::kKeyBlocks * (warp() % S::kKeyWarps);
    Softmax softmax(p, row, group, warp_query, keys);
    Block<float> sums[kFeatureBlocks] = {};
    const bool active = softmax.any_active();

    if (tiles > 0 && (!p.head_mask || __syncthreads_or(active))) {
      // The first tiles are on their way while the queries are read, unless they hold tokens that are yet to be stored.
      const Range stored = p.appends_inline ? keys & Range{row.past, row.past + row.count} : Range{};
      const bool waits = stored.size() > 0 && stored.low - keys.low < (S::kStages - 1) * S::kKeys;
#pragma unroll 1
      for (int step = 0; step < S::kStages; ++step) {
        if (step == (waits ? 0 : S::kStages - 1)) {
          read_inputs(stored);
          __syncthreads();
        } else {
          fetch(step - waits, step - waits);
        }
      }
      Block<T> held[S::kHoldsQueries ? kFeatureBlocks : 1];
      const auto query_block = [&](int k) { return queries().template block<S::kBytes>(warp_query - first_query, k); };
#pragma unroll
      for (int k = 0; k < S::kHoldsQueries * kFeatureBlocks; ++k) held[k] = query_block(k);

      for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == S::kStages ? 0 : stage + 1) {
        ptx::wait_copies<S::kStages - 2>();
        const bool careful = __syncthreads_or(met_lost_page) || p.mask || p.bias || p.weights;
        fetch(tile + S::kStages - 1, stage == 0 ? S::kStages - 1 : stage - 1);
        if (!active) continue;

        Block<float> scores[S::kKeyBlocks] = {};
        with_cell_type([&]<DType kCell>() {
#pragma unroll
          for (int n = 0; n < S::kKeyBlocks; ++n) {
            panel(stage, kKey)
                .template for_each_key_block<T, kCell>(
                    warp_key + 16 * n, p.head_size, [&](int k, const Block<T>& block) {
                      mma(scores[n], S::kHoldsQueries ? held[S::kHoldsQueries * k] : query_block(k), block);
                    });
          }
        });

        const int first = tile * S::kKeys + warp_key;
        uint32_t keep[2 * S::kKeyBlocks];
#pragma unroll
        for (uint32_t& both : keep) both = ~0u;
        softmax.template shape<sizeof(T) == 4>(p, scores, first);
        softmax.limit(scores, first);
        if (careful) adjust(scores, keep, softmax, warp_query, first);
        const float2 shrink = softmax.weigh(scores);
        if (__any_sync(~0u, shrink.x != 1.f || shrink.y != 1.f)) scale_rows(sums, shrink);

        with_cell_type([&]<DType kCell>() {
#pragma unroll
          for (int n = 0; n < S::kKeyBlocks; ++n) {
            const Block<T> weights = round_block<T>(scores[n]);
            panel(stage, kValue)
                .template for_each_value_block<T, kCell>(
                    warp_key + 16 * n, p.head_size, keep + 2 * n,
                    [&](int k, const Block<T>& block) { mma(sums[k], weights, block); });
          }
        });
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

  template <typename F>
  __device__ __forceinline__ void with_cell_type(F f) const {
    if constexpr (S::kBytes) {
      if (p.cache.dtype == DType::kFloat8) return f.template operator()<DType::kFloat8>();
    }
    f.template operator()<DType::kInt8>();
  }

  // Puts the queries in shared memory, and the new tokens with indices in `stored` in the cache.
  __device__ __forceinline__ void read_inputs(Range stored) const {
    constexpr int kAtOnce = S::kThreads / S::kLanes;
    const int feature = threadIdx.x % S::kLanes * kFeatures, new_heads = 2 * stored.size();
    const int real = min(S::kQueries, row.count * p.heads_per_group - first_query);
#pragma unroll 1
    for (int first = 0; first < new_heads + real; first += kAtOnce) {
      const int i = first + threadIdx.x / S::kLanes, number = i - new_heads;
      const Query query(p, group, first_query + max(number, 0));
      const int name = number < 0 ? i % 2 : kQuery;
      const Place at =
          number < 0 ? Place{stored.low - row.past + i / 2, group, feature} : Place{query.token, query.head, feature};
      const bool present = number < real && feature < p.head_size;
      const Features x = read_input(p, name, row, at, present);
      if (number >= 0 && number < real) queries().store(x, number, feature);
      if (number < 0 && present) write_cell<S::kBytes || S::kConverts>(p, name, x, row.destination(p, at.token), at);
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
      if (!S::kConverts || p.cache.dtype == (sizeof(T) == 4 ? DType::kFloat32 : p.inputs[kQuery].dtype)) {
        copy<kRun>(own, first, stage);
      } else if constexpr (S::kConverts) {
        convert<kRun>(own, first, stage);
      }
    }
    ptx::commit_copies();
  }

  template <int kRun>
  __device__ __forceinline__ void copy(int own, int first, int stage) const {
    constexpr int kCellBytes = sizeof(typename S::Cell);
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
  __device__ __forceinline__ void adjust(Block<float> (&scores)[S::kKeyBlocks], uint32_t (&keep)[2 * S::kKeyBlocks],
                                         const Softmax& softmax, int warp_query, int first) const {
    float logits[8 * S::kKeyBlocks];  // in local memory, so that the loop is short to compile
    uint32_t inside = 0, used = 0;
    int count = 0;
    for_each_score(scores, [&](float& score, int i, int key) {
      inside |= uint32_t{softmax.sees(i, first + key)} << count;
      logits[count++] = score;
    });
    const Query upper(p, group, warp_query + block_row(0)), lower(p, group, warp_query + block_row(1));
#pragma unroll 1
    for (; inside; inside &= inside - 1) {
      const int n = __ffs(inside) - 1, index = keys.low + first + block_column(n / 4) + n % 2;
      const int token = n & 2 ? lower.token : upper.token, head = n & 2 ? lower.head : upper.head;
      const int cell = Row::own_cell(p, index);
      const bool seen = !p.mask || p.mask.flag(row.id, head, token, cell);
      float logit = logits[n] + (p.bias ? kLog2E * p.bias.number(row.id, head, token, cell) : 0.f);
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

  // Adds up the warps that share queries, through shared memory, and writes the result or the team's part of it.
  __device__ __forceinline__ void write(const Block<float> (&sums)[kFeatureBlocks], const Softmax& softmax,
                                        int slot) const {
    const auto line = [](int warp, int query) {
      return reinterpret_cast<float*>(shared_memory()) + (16 * warp + query) * S::kSumStride;
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* mine = line(warp(), block_row(i));
#pragma unroll
      for (int k = 0; k < kFeatureBlocks; ++k) {
        const float2 a = sums[k].pairs[0][i], b = sums[k].pairs[1][i];
        if constexpr (S::kBytes) {
          *reinterpret_cast<float4*>(mine + 16 * k + 2 * block_column(0)) = {a.x, b.x, a.y, b.y};
        } else {
          *reinterpret_cast<float2*>(mine + 16 * k + block_column(0)) = a;
          *reinterpret_cast<float2*>(mine + 16 * k + block_column(1)) = b;
        }
      }
      if (lane_id() % 4 == 0) *reinterpret_cast<float2*>(mine + S::kHeadSize) = {softmax.top[i], softmax.total[i]};
    }
    __syncthreads();

    const int feature = threadIdx.x % S::kLanes * kFeatures, count = min(S::kQueries, p.queries() - first_query);
#pragma unroll 1
    for (int number = threadIdx.x / S::kLanes; number < count && feature < p.head_size;
         number += S::kThreads / S::kLanes) {
      const auto of_warp = [&](int n) {
        const float* theirs = line(number / 16 * S::kKeyWarps + n, number % 16);
        return Partial{theirs[S::kHeadSize], theirs[S::kHeadSize + 1], load_features(theirs, DType::kFloat32, feature)};
      };
      Partial part = of_warp(0);
#pragma unroll
      for (int n = 1; n < S::kKeyWarps; ++n) part.add(of_warp(n));
      const Query query(p, group, first_query + number);
      part.total = final_total(p, row, query.token, query.head, part.total);
      if (slot < 0) {
        write_output(p, part, row.id, query.token * p.heads() + query.head, query.head, stored_group, feature);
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

}  // namespace jax_ssm::attention
