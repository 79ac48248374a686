// What both chunk scans share: a block's work, and what a warpgroup reads and writes in global memory.
#pragma once

#include <cstddef>

#include "common/launch.cuh"
#include "delta/chunk.cuh"
#include "recurrent/state_slice.cuh"

namespace jax_ssm::delta {

// A block scans one sequence, for some neighbouring head slices of one group.
struct ScanWork {
  const Problem& problem;
  const Scan& scan;
  int index;  // of the sequence
  Sequence sequence;
  int group, first_head_slice, head_slices;
  int chunks;
  int start, step;  // the first chunk to visit, counted within the sequence, and the direction
  int number_of_chunk_zero;

  __host__ __device__ static int blocks_per_group(const Extents& extents, int slices_per_block) {
    return ceil_div(extents.head_slices_per_group(), slices_per_block);
  }

  static int64_t blocks(const ScanParams& params, int slices_per_block) {
    const Extents& extents = params.problem.extents;
    return int64_t{params.scans()} * params.problem.sequences.count() * extents.groups *
           blocks_per_group(extents, slices_per_block);
  }

  // The blocks of a group are neighbours, so they find each other's keys and queries in L2.
  __device__ __forceinline__ ScanWork(const ScanParams& params, int slices_per_block)
      : problem(params.problem), scan(blockIdx.x < gridDim.x / params.scans() ? params.first : params.second) {
    const Extents& extents = problem.extents;
    const uint32_t blocks = blocks_per_group(extents, slices_per_block), per_group = extents.head_slices_per_group();
    const int before = blockIdx.x % blocks * slices_per_block;
    group = blockIdx.x / blocks % extents.groups;
    first_head_slice = group * per_group + before;
    head_slices = min(slices_per_block, int(per_group) - before);

    const int place = blockIdx.x / blocks / extents.groups % problem.sequences.count();
    index = params.queue ? params.queue[place] : place;
    sequence = problem.sequences.at(index).without_resets();
    chunks = ceil_div(sequence.length, kChunk);
    start = scan.backwards() ? chunks - 1 : 0;
    step = scan.backwards() ? -1 : 1;
    number_of_chunk_zero = problem.sequences.first_chunk(index, kChunk);
  }

  // The number that Sequences gives the k-th chunk visited.
  __device__ __forceinline__ int number(int k) const { return number_of_chunk_zero + start + k * step; }

  // The place of that chunk's Factors and Inverse.
  __device__ __forceinline__ uint32_t record(int k, int head) const { return number(k) * problem.extents.heads + head; }

  __device__ __forceinline__ Rows rows(int k) const {
    Rows rows;
    Chunk{sequence, (start + k * step) * kChunk}.find_tokens(moved_row(), 16, rows.indices);
    return rows;
  }
};

struct HeadSlice {
  int head, p_slice;

  __device__ __forceinline__ HeadSlice(const Extents& extents, uint32_t index)
      : head(index / extents.p_slices()), p_slice(index % extents.p_slices()) {}

  // The first of this thread's eight columns in a token's row of the inputs or outputs, or -1 past `p`.
  __device__ __forceinline__ int column(const Extents& extents) const {
    const int within = p_slice * kTile + moved_column();
    return within < extents.p ? head * extents.p + within : -1;
  }

  template <int kSlices>
  __device__ __forceinline__ void load_state(WarpTile<float> (&state)[kSlices], const ScanWork& work) const {
    const Ends ends = ends_of(work);
    each_element(state, [&](float& value) { value = ends.blank; });
    if (ends.read >= 0) slice_of(work).load(state, work.scan.initial, ends.read);
  }

  template <int kSlices>
  __device__ __forceinline__ void store_state(WarpTile<float> (&state)[kSlices], const ScanWork& work) const {
    const Ends ends = ends_of(work);
    if (ends.erase) each_element(state, [](float& value) { value = 0.f; });
    if (ends.write >= 0) slice_of(work).store(state, work.scan.final, ends.write);
  }

  // The tiles that take the state on entering the k-th chunk, or null.
  template <typename T>
  __device__ __forceinline__ Tile<T>* checkpoint(const ScanWork& work, int k) const {
    Tile<T>* const tiles = static_cast<Tile<T>*>(work.scan.checkpoints);
    return tiles ? tiles + checkpoint_tile(work.problem.extents, work.number(k), head, p_slice) : nullptr;
  }

 private:
  __device__ __forceinline__ static Ends ends_of(const ScanWork& work) {
    return {work.scan.initial, work.scan.final, work.scan.backwards(), work.sequence, work.index};
  }

  __device__ __forceinline__ StateSlice slice_of(const ScanWork& work) const {
    const Extents& extents = work.problem.extents;
    return {extents.heads, extents.state_p, extents.state_n, head, p_slice * kTile, 0};
  }
};

// A thread's share of a warpgroup's copies between tiles and global memory. Those to shared memory are asynchronous.
template <typename T>
class TileMover {
 public:
  __device__ __forceinline__ explicit TileMover(const ScanWork& work) : work(work) {}

  // `array` is the queries or the keys.
  __device__ __forceinline__ void fetch_slice(Tile<T>& tile, const void* array, int slice, const Rows& rows) const {
    const int within = slice * kTile + moved_column();
    rows.fetch(tile.elements + offset, static_cast<const T*>(array) + (work.group * extents.n + within),
               extents.groups * extents.n * sizeof(T), within < extents.n);
  }

  // `column` is a HeadSlice's.
  __device__ __forceinline__ void fetch_inputs(Tile<T>& tile, int column, const Rows& rows) const {
    rows.fetch(tile.elements + offset, static_cast<const T*>(work.scan.inputs) + column, row_bytes(), column >= 0);
  }

  __device__ __forceinline__ void store_outputs(const Tile<T>& tile, int column, const Rows& rows) const {
    if (column < 0 || !work.scan.outputs) return;
    Vector<T, 8> octets[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) octets[r] = Vector<T, 8>::load(tile.elements + offset + 16 * r * kTile);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      T* const target = rows.find(r, static_cast<T*>(work.scan.outputs) + column, row_bytes());
      if (rows.indices[r] >= 0) store_whole(octets[r], target);
    }
  }

  // Fills in the zeros below the diagonal.
  __device__ __forceinline__ void fetch_inverse(Tile<T>& tile, uint32_t record) const {
    const Inverse<T>& inverse = static_cast<const Inverse<T>*>(work.problem.inverses)[record];
    const int row = moved_row() / 8, column = moved_column() / 8;
    const T* const first = inverse.matrices[inverse.index(row, column)] + moved_row() % 8 * 8;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      copy_octet(tile.elements + offset + 16 * r * kTile, first + 2 * r * 8 * 8, row + 2 * r <= column);
    }
  }

  // With `normalize`, the queries' scales are left out: another block may be writing them.
  __device__ __forceinline__ void fetch_factors(Factors& factors, uint32_t record) const {
    const uint32_t byte = threadIdx.x % kWarpgroup * 16;
    if (byte >= (work.problem.normalize ? offsetof(Factors, query_scale) : sizeof(Factors))) return;
    ptx::copy_async(reinterpret_cast<char*>(&factors) + byte,
                    reinterpret_cast<const char*>(work.problem.factors + record) + byte);
  }

 private:
  __device__ __forceinline__ uint32_t row_bytes() const { return extents.heads * extents.p * sizeof(T); }

  const ScanWork& work;
  const Extents& extents = work.problem.extents;
  const int offset = moved_offset<T>();
};

// A warp's rows of a checkpoint are contiguous. It writes them to its rows of `staging`, ...
template <typename T>
__device__ __forceinline__ void stage_checkpoint(const WarpTile<T>& state, Tile<T>& staging) {
  __syncwarp();
  store_warp_tile<kAsStored>(state, staging, warp_tile_row());
  __syncwarp();
}

// ... and from there to global memory, in whole lines.
template <typename T>
__device__ __forceinline__ void store_checkpoint(const Tile<T>& staging, Tile<T>& target) {
  constexpr int kVectors = 16 * kTile / Vector<T>::kSize / 32;
  const int first = warp_tile_row() * kTile / Vector<T>::kSize + lane_id();
  uint4 vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) vectors[i] = reinterpret_cast<const uint4*>(&staging)[first + 32 * i];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) __stcs(reinterpret_cast<uint4*>(&target) + first + 32 * i, vectors[i]);
}

}  // namespace jax_ssm::delta
