// The kernel for up to 16 queries a group, with no rare option. A block takes its team's share of the keys of one
// group. Each warp streams 16 keys at a time through a ring of its own, so the warps meet only around a row.
#include <algorithm>

#include "attention/inbox.cuh"
#include "attention/inputs.cuh"
#include "attention/panel.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kQueries = 16, kRun = 16, kStages = 2;

// Products are of `Compute`, and the cache holds `Stored` cells: the same, or bytes.
template <typename Compute, typename Stored, int kSize>
struct Shape {
  using T = Compute;
  using Cell = Stored;
  static constexpr bool kBytes = sizeof(Cell) == 1;
  static constexpr int kHeadSize = kSize, kLanes = kSize / kFeatures, kPanelBytes = kRun * kSize * sizeof(Cell);
  static constexpr int kWarps = std::min(8, 16 * 1024 / kPanelBytes), kThreads = 32 * kWarps, kKeys = kRun * kWarps;
  static constexpr int kQueryBytes = kQueries * kSize * sizeof(T);

  // Of a warp's ring, which takes its sums at the end of a row.
  static constexpr int kRingBytes = std::max(kStages * 2 * kPanelBytes, kQueries* int{sizeof(SharedSums<kSize>)});
  static constexpr int kSharedBytes = kQueryBytes + kWarps * kRingBytes;
  static_assert(kSharedBytes + sizeof(Inbox<kSize>) <= kPortableSharedBytes);

  __device__ static bool clustered(const Params& p) { return ptx::kHasClusters && !kBytes && p.partials.clustered; }
};

// One block's work on one row.
template <typename S>
class Pass {
  using T = typename S::T;
  using Cells = Panel<typename S::Cell, S::kHeadSize>;
  static constexpr int kFeatureBlocks = S::kHeadSize / 16;

 public:
  __device__ __forceinline__ Pass(const Params& p, const Row& row, int group, Range keys)
      : p(p), row(row), group(group), keys(keys), stored_group(cache_group(p, group)) {}

  __device__ __forceinline__ static Panel<T, S::kHeadSize> queries() { return {shared_memory()}; }

  __device__ __forceinline__ static auto& inbox() {
    return *reinterpret_cast<Inbox<S::kHeadSize>*>(shared_memory() + S::kSharedBytes);
  }

  __device__ __forceinline__ void run(int slot) {
    if (keys.size() > 0) start();
    Softmax softmax(p, row, group, 0, keys);
    Fragment<float> sums[kFeatureBlocks] = {};
    __syncthreads();

    for (int first = kRun * warp(), stage = 0; first < keys.size(); first += S::kKeys) {
      ptx::wait_copies<kStages - 1>();
      __syncwarp();
      if (S::kBytes && p.cache.dtype == DType::kFloat8) {
        take<DType::kFloat8>(first, stage, softmax, sums);
      } else {
        take<DType::kInt8>(first, stage, softmax, sums);
      }
      __syncwarp();
      fetch(first + kStages * S::kKeys, stage, keys.high);
      stage = (stage + 1) % kStages;
    }
    softmax.close();
    share_sums<S::kBytes>(sums, softmax, sums_of(warp()), p.queries());
    __syncthreads();
    if (S::clustered(p)) ptx::cluster_wait();
    write(slot);
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static int warp() { return threadIdx.x / 32; }
  __device__ __forceinline__ char* ring(int warp) const {
    return shared_memory() + S::kQueryBytes + warp * S::kRingBytes;
  }
  __device__ __forceinline__ Cells panel(int warp, int stage, int name) const {
    return {ring(warp) + (2 * stage + name) * S::kPanelBytes};
  }
  __device__ __forceinline__ auto* sums_of(int warp) const {
    return reinterpret_cast<SharedSums<S::kHeadSize>*>(ring(warp));
  }

  // Fills the rings, and meanwhile puts the queries in shared memory and the share's new tokens in the cache. Those
  // that belong in the rings go there directly.
  __device__ __forceinline__ void start() {
    const Range fresh = p.appends_inline ? keys & Range{row.past, row.past + row.count} : Range{};
    const int feature = threadIdx.x % S::kLanes * kFeatures, new_heads = 2 * fresh.size();
#pragma unroll 1
    for (int first = 0; first < new_heads + p.queries(); first += S::kThreads / S::kLanes) {
      const int i = first + threadIdx.x / S::kLanes, number = i - new_heads, name = number < 0 ? i % 2 : kQuery;
      const Query query(p, group, max(number, 0));
      const Place at =
          number < 0 ? Place{fresh.low - row.past + i / 2, group, feature} : Place{query.token, query.head, feature};
      const bool present = at.token < row.count && feature < p.head_size;
      const T* source = static_cast<const T*>(p.inputs[name].data) + input_offset(p, name, row.id, at);
      const Vector<T> bits = present ? Vector<T>::load(source) : Vector<T>{};
      Turns<true> turns(p.rope, feature, position_of(p, row, present ? at.token : 0));
#pragma unroll 1
      for (int stage = 0; stage < kStages && first == 0; ++stage) {
        fetch(kRun * warp() + stage * S::kKeys, stage, p.appends_inline ? row.past : keys.high);
      }

      Features x;
      bits.to(x.at);
      if (p.rope.pairs) {
        turns.settle();
        const Features turned = turns.rotate(x);
        if (present && name != kValue) Vector<T>::from(turned.at).to(x.at);
      }
      if (number < 0) {
        append(name, x, at, present);
      } else if (number < p.queries()) {
        S::kBytes ? queries().store_for_bytes(x, number, feature) : queries().store(x, number, feature);
      }
    }
  }

  __device__ __forceinline__ void append(int name, const Features& x, Place at, bool present) const {
    const int cell = row.destination(p, at.token), key = row.past + at.token - keys.low;
    const auto store = [&](void* target) {
      if constexpr (S::kBytes) {
        store_bytes<true>(in_cache_units(p, name, x, group), target, p.cache.dtype);
      } else {
        Vector<T>::from(x.at).store(static_cast<T*>(target));
      }
    };
    if (present && cell != kNoCell) {
      store(p.cache.cells[name] + (cell_offset(p, cell, group) + at.feature) * sizeof(typename S::Cell));
    }
    if (key < kStages * S::kKeys) store(panel(key / kRun % S::kWarps, key / S::kKeys, name).at(key % kRun, at.feature));
  }

  // Starts to bring this warp's run from key `first` into a stage, with zeros for the keys and features that there are
  // not. It leaves out the keys with indices from `end` on. Each lane finds one key's cell, for the whole warp.
  __device__ __forceinline__ void fetch(int first, int stage, int end) {
    if (first < keys.size()) {
      const int key = first + lane_id() % kRun;
      const bool exists = key < keys.size();
      int own = exists ? Row::place(p, row.id, Row::own_cell(p, keys.low + key)) : kNoCell;
      lost = (lost & ~(1 << stage)) | (exists && own == kNoCell) << stage;
      if (exists && keys.low + key >= end) own = kFresh;

      constexpr int kCellBytes = sizeof(typename S::Cell);
      const int vector = lane_id() % Cells::kVectors;
      const bool inside = 16 * vector < p.head_size * kCellBytes;
      const int64_t column = stored_group * p.head_size * kCellBytes + 16 * vector * inside;
      const char *key_cells = p.cache.cells[kKey] + column, *value_cells = p.cache.cells[kValue] + column;
      const uint32_t stride = p.cache.groups * p.head_size * kCellBytes;
      const auto copy = [&](int line, int cell, bool valid) {
        const int64_t offset = flat(cell, stride, 0);
        ptx::copy_async(panel(warp(), stage, kKey).vector(line, vector), key_cells + offset, valid);
        ptx::copy_async(panel(warp(), stage, kValue).vector(line, vector), value_cells + offset, valid);
      };
      constexpr int kAtOnce = 32 / Cells::kVectors;
      const int top = lane_id() / Cells::kVectors, opening = __shfl_sync(~0u, own, 0);
      if (__all_sync(~0u, opening >= 0 && own == opening + lane_id() % kRun)) {
#pragma unroll
        for (int i = 0; i < kRun; i += kAtOnce) copy(top + i, opening + top + i, inside);
      } else {
#pragma unroll 1
        for (int line = top; line < kRun; line += kAtOnce) {
          const int cell = __shfl_sync(~0u, own, line);
          if (cell != kFresh) copy(line, max(cell, 0), inside && cell >= 0);
        }
      }
    }
    ptx::commit_copies();
  }

  // Adds a run of keys to the sums.
  template <DType kCell>
  __device__ __forceinline__ void take(int first, int stage, Softmax& softmax,
                                       Fragment<float> (&sums)[kFeatureBlocks]) const {
    Fragment<float> halves[2] = {}, scores[1];  // two sums, since each product waits for the one before it
    panel(warp(), stage, kKey)
        .template for_each_key_block<T, kCell>(
            0, p.head_size, [&](int k, const Fragment<T>& block) { mma(halves[k % 2], queries().block(0, k), block); });
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 a = halves[0].pairs[n / 2][n % 2], b = halves[1].pairs[n / 2][n % 2];
      scores[0].pairs[n / 2][n % 2] = {a.x + b.x, a.y + b.y};
    }
    softmax.template shape<false>(p, scores, first);
    if (const uint32_t gone = __ballot_sync(~0u, lost >> stage & 1)) {
      for_each_score(scores, [&](float& score, int, int key) { score = gone >> key & 1 ? not_a_number() : score; });
    }
    softmax.limit(scores, first);
    const float2 shrink = softmax.weigh(scores);
    if (__any_sync(~0u, shrink.x != 1.f || shrink.y != 1.f)) scale_rows(sums, shrink);

    constexpr uint32_t kAll[2] = {~0u, ~0u};
    const Fragment<T> weights = round_fragment<T>(scores[0]);
    panel(warp(), stage, kValue)
        .template for_each_value_block<T, kCell>(
            0, p.head_size, kAll, [&](int k, const Fragment<T>& block) { mma(sums[k], weights, block); });
  }

  // Adds up the warps' sums, and writes the result or the team's part of it.
  __device__ __forceinline__ void write(int slot) const {
    const int feature = threadIdx.x % S::kLanes * kFeatures;
#pragma unroll 1
    for (int number = threadIdx.x / S::kLanes; number < p.queries() && feature < p.head_size;
         number += S::kThreads / S::kLanes) {
      Partial part = Partial::sum_of<S::kWarps>([&](int n) { return sums_of(n)[number].part(feature); });
      const Query query(p, group, number);
      const int place = query.token * p.heads() + query.head;
      part.total = final_total(p, row, query.token, query.head, part.total);
      if (S::clustered(p)) {
        inbox().send(part, slot / 2, number, feature);
      } else if (slot >= 0) {
        write_partial(p, part, slot, place, feature);
      } else {
        Vector<T>::from(output_of(p, part, query.head, stored_group).at)
            .store(static_cast<T*>(p.out) + output_offset(p, row.id, place, feature));
      }
    }
  }

  const Params& p;
  const Row row;
  const int group;
  const Range keys;
  const int stored_group;
  int lost = 0;  // for each stage, whether this lane's key is in a page outside the pool
};

// A team's blocks are neighbours, so that they read neighbouring memory at about the same time. In clusters a
// group's are.
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 2) decode(const __grid_constant__ Params p) {
  int team = blockIdx.x / p.by_groups, group = blockIdx.x - team * p.groups;
  if (S::clustered(p)) {
    group = blockIdx.x / p.by_teams, team = blockIdx.x - group * p.partials.teams;
    ptx::cluster_announce();
  }
  Schedule<S::kKeys> schedule(p, team);
#pragma unroll 1
  for (int i = p.queries() * S::kLanes + threadIdx.x; i < kQueries * S::kLanes; i += S::kThreads) {
    Pass<S>::queries().store({}, i / S::kLanes, i % S::kLanes * kFeatures);
  }
  while (!schedule.done()) {
    const Row row(p, schedule.row());
    const Share share = schedule.take(p, row);
    Pass<S>(p, row, group, share.keys).run(share.slot);
  }
  if (S::clustered(p)) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
    if (team < p.queries()) Pass<S>::inbox().template write<typename S::T, S::kThreads>(p, group, team);
  } else if (p.partials.teams && group == 0 && threadIdx.x == 0) {
    p.partials.rows[team] = schedule.begun();
  }
}

template <typename S>
Attender attender() {
  const auto start = [](const Params& p, const Device& device) {
    const int64_t teams = p.partials.teams ? p.partials.teams : p.rows;
    Grid grid = {teams * p.groups, S::kThreads, S::kSharedBytes};
    if (p.partials.clustered) grid.shared_bytes += sizeof(Inbox<S::kHeadSize>), grid.cluster_blocks = teams;
    launch(decode<S>, grid, device, p);
  };
  return {start, {kQueries, S::kKeys}};
}

template <typename T, typename Cell>
Attender of_cells(int head_size) {
  if (head_size <= 64) return attender<Shape<T, Cell, 64>>();
  return head_size <= 128 ? attender<Shape<T, Cell, 128>>() : attender<Shape<T, Cell, 256>>();
}

template <typename T>
Attender of_type(const Params& p) {
  return size_of(p.cache.dtype) == 1 ? of_cells<T, uint8_t>(p.head_size) : of_cells<T, T>(p.head_size);
}

}  // namespace

Attender decode_kernel(const Params& p) {
  return p.inputs[kQuery].dtype == DType::kBfloat16 ? of_type<bfloat16>(p) : of_type<float16>(p);
}

}  // namespace jax_ssm::attention
