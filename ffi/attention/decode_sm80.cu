// Decoding with mma.sync: up to 16 queries a group, in a 16-bit type. It runs on every supported card. It leaves masks,
// biases, beams and the other options that read memory for each score to the general kernel.
//
// Grid: one block for each split and group. A split takes an equal part of all the rows' keys (schedule.cuh).
//
// Warps: up to eight, all alike. Each takes 16 keys at a time, copies them itself with cp.async, and keeps its own
// softmax and accumulator. So the block synchronises only at the start and the end of a row.
//
// Shared memory: the 16 queries, and for each warp two stages of 16 keys and 16 values. The epilogue reuses a warp's
// stages for its accumulator. A block in a cluster also has a StagingBuffer.
#include <algorithm>

#include "attention/cluster_merge.cuh"
#include "attention/inputs.cuh"
#include "attention/panel.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kQueries = 16, kWarpKeys = 16, kStages = 2;

// The tensor cores multiply `Compute`. The cache holds `Stored`, which is the same type or a byte.
template <typename Compute, typename Stored, int kSize>
struct Shape {
  using T = Compute;
  using Cell = Stored;
  static constexpr bool kBytes = sizeof(Cell) == 1;
  static constexpr int kHeadSize = kSize, kLanes = kSize / kFeatures, kPanelBytes = kWarpKeys * kSize * sizeof(Cell);
  static constexpr int kWarps = std::min(8, 16 * 1024 / kPanelBytes), kThreads = 32 * kWarps,
                       kKeys = kWarpKeys * kWarps;
  static constexpr int kQueryBytes = kQueries * kSize * sizeof(T);

  // One warp's shared memory, which holds its stages and later its accumulator.
  static constexpr int kWarpBytes =
      std::max(kStages * 2 * kPanelBytes, kQueries* int{sizeof(SharedAccumulator<kSize>)});
  static constexpr int kSharedBytes = kQueryBytes + kWarps * kWarpBytes;
  static_assert(kSharedBytes + sizeof(StagingBuffer<kSize>) <= kPortableSharedBytes);

  __device__ static bool clustered(const Params& p) { return ptx::kHasClusters && !kBytes && p.partials.clustered; }
};

// One block's work on one row.
template <typename S>
class RowPass {
  using T = typename S::T;
  using Cells = Panel<typename S::Cell, S::kHeadSize>;
  static constexpr int kFeatureFragments = S::kHeadSize / 16;

 public:
  __device__ __forceinline__ RowPass(const Params& p, const Row& row, int group, Range keys)
      : p(p), row(row), group(group), keys(keys), stored_group(cache_group(p, group)) {}

  __device__ __forceinline__ static Panel<T, S::kHeadSize> queries() { return {shared_memory()}; }

  __device__ __forceinline__ static auto& staging() {
    return *reinterpret_cast<StagingBuffer<S::kHeadSize>*>(shared_memory() + S::kSharedBytes);
  }

  __device__ __forceinline__ void run(int slot) {
    if (keys.size() > 0) prologue();
    Softmax softmax(p, row, group, 0, keys);
    Fragment<float> accumulator[kFeatureFragments] = {};
    __syncthreads();

    for (int first = kWarpKeys * warp(), stage = 0; first < keys.size(); first += S::kKeys) {
      ptx::wait_copies<kStages - 1>();
      __syncwarp();
      if (S::kBytes && p.cache.dtype == DType::kFloat8) {
        accumulate<DType::kFloat8>(first, stage, softmax, accumulator);
      } else {
        accumulate<DType::kInt8>(first, stage, softmax, accumulator);
      }
      __syncwarp();
      fetch(first + kStages * S::kKeys, stage, keys.high);
      stage = (stage + 1) % kStages;
    }
    softmax.reduce_totals();
    store_accumulator<S::kBytes>(accumulator, softmax, accumulator_of(warp()), row.queries(p));
    __syncthreads();
    if (S::clustered(p)) ptx::cluster_wait();
    epilogue(slot);
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static int warp() { return threadIdx.x / 32; }
  __device__ __forceinline__ char* warp_buffer(int warp) const {
    return shared_memory() + S::kQueryBytes + warp * S::kWarpBytes;
  }
  __device__ __forceinline__ Cells panel(int warp, int stage, int name) const {
    return {warp_buffer(warp) + (2 * stage + name) * S::kPanelBytes};
  }
  __device__ __forceinline__ auto* accumulator_of(int warp) const {
    return reinterpret_cast<SharedAccumulator<S::kHeadSize>*>(warp_buffer(warp));
  }

  // Starts the first copies. While they are in flight, it rotates the queries into shared memory and appends the new
  // tokens among `keys` to the cache. A new token that belongs in one of these first stages is also written straight
  // there, since the copies skip it.
  __device__ __forceinline__ void prologue() {
    const Range fresh = p.appends_inline ? keys & Range{row.past, row.past + row.count} : Range{};
    const int feature = threadIdx.x % S::kLanes * kFeatures, new_heads = 2 * fresh.size();
#pragma unroll 1
    for (int first = 0; first < new_heads + p.queries(); first += S::kThreads / S::kLanes) {
      const int i = first + threadIdx.x / S::kLanes, number = i - new_heads, name = number < 0 ? i % 2 : kQuery;
      const Query query(p, group, max(number, 0));
      const Place at =
          number < 0 ? Place{fresh.low - row.past + i / 2, group, feature} : Place{query.token, query.head, feature};
      const bool present = at.token < row.count && feature < p.head_size;
      const T* source = reinterpret_cast<const T*>(p.inputs[name].data) + input_offset(p, name, row, at);
      const Vector<T> bits = present ? Vector<T>::load(source) : Vector<T>{};
      Rotation<true> rotation(p.rope, feature, position_of(p, row, present ? at.token : 0));
#pragma unroll 1
      for (int stage = 0; stage < kStages && first == 0; ++stage) {
        fetch(kWarpKeys * warp() + stage * S::kKeys, stage, p.appends_inline ? row.past : keys.high);
      }

      Features x;
      bits.to(x.at);
      if (p.rope.pairs) {
        rotation.evaluate();
        const Features turned = rotation.rotate(x);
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
    if (key < kStages * S::kKeys)
      store(panel(key / kWarpKeys % S::kWarps, key / S::kKeys, name).at(key % kWarpKeys, at.feature));
  }

  // Starts to copy this warp's 16 keys from `first` on, and their values, into a stage. Missing keys and features
  // become zeros. Keys whose index is `end` or more are skipped, because `append` writes them. Each lane looks up one
  // key's cell, and passes it to the others by a shuffle.
  __device__ __forceinline__ void fetch(int first, int stage, int end) {
    if (first < keys.size()) {
      const int key = first + lane_id() % kWarpKeys;
      const bool exists = key < keys.size();
      int own = exists ? Row::place(p, row.id, Row::own_cell(p, keys.low + key)) : kNoCell;
      invalid_pages = (invalid_pages & ~(1 << stage)) | (exists && own == kNoCell) << stage;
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
      const int first_line = lane_id() / Cells::kVectors, first_cell = __shfl_sync(~0u, own, 0);
      if (__all_sync(~0u, first_cell >= 0 && own == first_cell + lane_id() % kWarpKeys)) {  // the cells are consecutive
#pragma unroll
        for (int i = 0; i < kWarpKeys; i += kAtOnce) copy(first_line + i, first_cell + first_line + i, inside);
      } else {
#pragma unroll 1
        for (int line = first_line; line < kWarpKeys; line += kAtOnce) {
          const int cell = __shfl_sync(~0u, own, line);
          if (cell != kFresh) copy(line, max(cell, 0), inside && cell >= 0);
        }
      }
    }
    ptx::commit_copies();
  }

  // Adds the 16 keys and values in a stage to the softmax and the accumulator.
  template <DType kCell>
  __device__ __forceinline__ void accumulate(int first, int stage, Softmax& softmax,
                                             Fragment<float> (&accumulator)[kFeatureFragments]) const {
    Fragment<float> halves[2] = {}, scores[1];  // two accumulators, so that consecutive mma instructions overlap
    panel(warp(), stage, kKey)
        .template for_each_key_fragment<T, kCell>(0, p.head_size, [&](int k, const Fragment<T>& fragment) {
          mma(halves[k % 2], queries().fragment(0, k), fragment);
        });
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 a = halves[0].pairs[n / 2][n % 2], b = halves[1].pairs[n / 2][n % 2];
      scores[0].pairs[n / 2][n % 2] = {a.x + b.x, a.y + b.y};
    }
    softmax.template to_logits<false>(p, scores, first);
    if (const uint32_t invalid = __ballot_sync(~0u, invalid_pages >> stage & 1)) {
      for_each_score(scores, [&](float& score, int, int key) { score = invalid >> key & 1 ? not_a_number() : score; });
    }
    softmax.mask(scores, first);
    const float2 correction = softmax.exponentiate(scores);
    if (__any_sync(~0u, correction.x != 1.f || correction.y != 1.f)) scale_rows(accumulator, correction);

    constexpr uint32_t kAll[2] = {~0u, ~0u};
    const Fragment<T> weights = round_fragment<T>(scores[0]);
    panel(warp(), stage, kValue)
        .template for_each_value_fragment<T, kCell>(
            0, p.head_size, kAll, [&](int k, const Fragment<T>& fragment) { mma(accumulator[k], weights, fragment); });
  }

  // Merges the warps' accumulators. It writes the output, or a partial result if other splits have keys of this row.
  __device__ __forceinline__ void epilogue(int slot) const {
    const int feature = threadIdx.x % S::kLanes * kFeatures;
#pragma unroll 1
    for (int number = threadIdx.x / S::kLanes; number < row.queries(p) && feature < p.head_size;
         number += S::kThreads / S::kLanes) {
      Partial part = Partial::sum_of<S::kWarps>([&](int n) { return accumulator_of(n)[number].part(feature); });
      const Query query(p, group, number);
      const int place = query.token * p.heads() + query.head;
      part.total = final_total(p, row, query.token, query.head, part.total);
      if (S::clustered(p)) {
        staging().send(part, slot / 2, number, feature);
      } else if (slot >= 0) {
        write_partial(p, part, slot, place, feature);
      } else {
        Vector<T>::from(output_of(p, part, query.head, stored_group).at)
            .store(static_cast<T*>(p.out) + output_offset(p, row, place, feature));
      }
    }
  }

  const Params& p;
  const Row row;
  const int group;
  const Range keys;
  const int stored_group;
  int invalid_pages = 0;  // for each stage, whether this lane's key is in a page outside the pool
};

// The blocks of a split have consecutive indices, so that they read neighbouring memory at about the same time. With
// clusters, the blocks of a group do instead, because a cluster's blocks must.
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 2) attention_decode_sm80(const __grid_constant__ Params p) {
  int split = blockIdx.x / p.by_groups, group = blockIdx.x - split * p.groups;
  if (S::clustered(p)) {
    group = blockIdx.x / p.by_splits, split = blockIdx.x - group * p.partials.splits;
    ptx::cluster_announce();
  }
  Scheduler<S::kKeys> scheduler(p, split);
  // The tensor cores take 16 queries, so the unused ones are zeros.
#pragma unroll 1
  for (int i = p.queries() * S::kLanes + threadIdx.x; i < kQueries * S::kLanes; i += S::kThreads) {
    RowPass<S>::queries().store({}, i / S::kLanes, i % S::kLanes * kFeatures);
  }
  while (!scheduler.done()) {
    const Row row(p, scheduler.row());
    const KeyRange range = scheduler.take(p, row);
    if (row.size) RowPass<S>(p, row, group, range.keys).run(range.slot);
  }
  if (S::clustered(p)) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
    if (split < p.queries()) RowPass<S>::staging().template merge<typename S::T, S::kThreads>(p, group, split);
  } else if (p.partials.splits && group == 0 && threadIdx.x == 0) {
    p.partials.rows[split] = scheduler.begun();
  }
}

template <typename S>
AttentionKernel kernel_of() {
  const auto start = [](const Params& p, const Device& device) {
    const int64_t splits = p.partials.splits ? p.partials.splits : p.rows;
    Grid grid = {splits * p.groups, S::kThreads, S::kSharedBytes};
    if (p.partials.clustered) grid.shared_bytes += sizeof(StagingBuffer<S::kHeadSize>), grid.cluster_blocks = splits;
    launch(attention_decode_sm80<S>, grid, device, p);
  };
  return {start, {kQueries, S::kKeys}};
}

template <typename T, typename Cell>
AttentionKernel of_cells(int head_size) {
  if (head_size <= 64) return kernel_of<Shape<T, Cell, 64>>();
  return head_size <= 128 ? kernel_of<Shape<T, Cell, 128>>() : kernel_of<Shape<T, Cell, 256>>();
}

template <typename T>
AttentionKernel of_type(const Params& p) {
  return size_of(p.cache.dtype) == 1 ? of_cells<T, uint8_t>(p.head_size) : of_cells<T, T>(p.head_size);
}

}  // namespace

AttentionKernel decode_kernel(const Params& p) {
  return p.inputs[kQuery].dtype == DType::kBfloat16 ? of_type<bfloat16>(p) : of_type<float16>(p);
}

}  // namespace jax_ssm::attention
