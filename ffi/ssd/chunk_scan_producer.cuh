// The producer of the chunk scan, which fills each stage with a chunk's keys, queries and weights.
#pragma once

#include "common/ptx/prefetch.cuh"
#include "ssd/chunk_scan.cuh"

namespace jax_ssm::ssd {

// One position's entries of Decays, and the chunk's last.
struct Position {
  float high, low, delta, last_high, last_low;

  __device__ __forceinline__ static Position load(const Decays& decays, int place) {
    return {decays.high[place], decays.low[place], decays.delta[place], decays.high[kChunk - 1],
            decays.low[kChunk - 1]};
  }

  __device__ __forceinline__ float kept() const { return ptx::exp2(last_high + last_low); }

  // `low` is small, so its share of a decay can be split between the two tokens without overflow.
  __device__ __forceinline__ void write(Weights& weights, int row, bool backwards) const {
    const float as_later = ptx::exp2(low), as_earlier = delta * ptx::exp2(-low);
    const float from_start = ptx::exp2(high + low), to_end = delta * ptx::exp2((last_high - high) + (last_low - low));
    weights.level_and_give[row] = backwards ? float2{-high, as_later} : float2{high, as_earlier};
    weights.take[row] = backwards ? as_earlier : as_later;
    weights.carry[row] = backwards ? to_end : from_start;
    weights.store[row] = backwards ? from_start : to_end;
    if (row == 0) weights.kept = kept();
  }
};

// A whole warpgroup calls fetch() and weigh() once for each chunk, in order, and then finish().
template <typename T, int kSlices, bool kOutputs>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Pass& pass, const Work& work, ChunkScanMemory<T, kSlices, kOutputs> memory)
      : pass(pass), work(work), memory(memory) {}

  // Waits for the stage, and starts to copy the keys and queries.
  __device__ __forceinline__ void fetch(int k, PipelineState current) const {
    const Rows rows = work.rows(k, moved_place);
    const auto fetch_slices = [&](Tile<T>* tiles, const void* array) {
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        rows.fetch(tiles[s].elements + offset, static_cast<const T*>(array) + column + s * kTile,
                   extents.groups * extents.n * sizeof(T), columns_left > s * kTile);
      }
    };
    memory.pipeline().producer_acquire(current);
    fetch_slices(memory.keys(current.stage), params.keys);
    if (kOutputs) fetch_slices(memory.queries(current.stage), params.queries);
  }

  // A thread makes the weights of one row for one consumer.
  __device__ __forceinline__ void weigh(int k, int stage) {
    if (served < work.head_slices) position.write(memory.weights(stage, served), row, params.backwards);
    kept *= position.kept();
    // Without outputs a chunk takes less time than a load, so that starts two chunks ahead, and a prefetch before it.
    const Position loaded = load_position(k + (kOutputs ? 1 : 2));
    position = kOutputs ? loaded : next_position, next_position = loaded;
    if (k + kAhead < work.chunks && row * kSector < sizeof(Decays)) {
      ptx::prefetch(reinterpret_cast<const char*>(&decays(k + kAhead)) + row * kSector);
    }
  }

  // In a pass that summarizes, stores the decay over the whole time split.
  __device__ __forceinline__ void finish() const {
    if (pass.summarizes && row == 0 && served < work.head_slices && head_slice == head * extents.p_slices()) {
      params.time_splits.kept[int64_t{work.slot} * extents.heads + head] = kept;
    }
  }

 private:
  static constexpr int kAhead = 6, kSector = 32;

  __device__ __forceinline__ const Decays& decays(int k) const {
    return params.decays[uint32_t(work.number(k)) * extents.heads + head];
  }

  __device__ __forceinline__ Position load_position(int k) const {
    return Position::load(decays(min(k, work.chunks - 1)), params.backwards ? kChunk - 1 - row : row);
  }

  const Pass& pass;
  const Work& work;
  const ChunkScanMemory<T, kSlices, kOutputs> memory;
  const ChunkScanParams& params = pass.params;
  const Extents& extents = params.extents;
  const int offset = moved_offset<T>(), moved_place = work.moved_place();
  const int columns_left = keep_in_register(extents.n - pass.first_slice * kTile - moved_column());
  const int column = keep_in_register((work.group + 1) * extents.n - columns_left);
  const int row = threadIdx.x % kChunk, served = threadIdx.x % kWarpgroup / kChunk;
  const int head_slice = work.first_head_slice + min(served, work.head_slices - 1),
            head = keep_in_register(head_slice / pass.by_p_slices);
  Position position = load_position(0), next_position = load_position(1);
  float kept = 1.f;
};

}  // namespace jax_ssm::ssd
