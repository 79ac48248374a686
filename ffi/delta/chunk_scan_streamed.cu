// The chunk scan for any card, dtype and `n`. A chunk's tiles need not fit in shared memory together: they stream
// through it one by one, and a tile that is used twice comes twice. docs/kernels/delta.md describes it.
#include "common/mma/pipeline.cuh"
#include "delta/chunk_scan_weights.cuh"

namespace jax_ssm::delta {
namespace {

template <typename T>
struct StreamMemory {
  static constexpr int kDepth = sizeof(T) == 2 ? 5 : 4;
  Tile<T> ring[kDepth];
  Tile<T> spare;  // for a checkpoint, then the scores, and then the outputs
  Weights weights;
};

// Brings a head slice's tiles in the order of their use. For each chunk they are:
//
//   the Factors; a slice of the queries and one of the keys, for each slice; the inputs; the Inverse;
//   each slice of the queries; each slice of the keys
//
// The queries are left out if the scan reads none.
template <typename T, typename Mma>
class TileStream {
 public:
  __device__ __forceinline__ TileStream(const ScanWork& work, const HeadSlice& slice, StreamMemory<T>& memory)
      : work(work), slice(slice), memory(memory) {
#pragma unroll 1
    for (int i = 0; i < kDepth - 1; ++i) fetch(i);
  }

  // Is a barrier of the block, after which the tile that it last returned is gone.
  __device__ __forceinline__ const Tile<T>& next() {
    ptx::wait_copies<kDepth - 2>();
    Mma::publish();
    __syncthreads();
    fetch(last);
    last = next_stage(last, kDepth);
    return memory.ring[last];
  }

 private:
  static constexpr int kDepth = StreamMemory<T>::kDepth;

  __device__ __forceinline__ void fetch(int place) {
    if (k < work.chunks) fetch_item(memory.ring[place]);
    ptx::commit_copies();
  }

  __device__ __forceinline__ void fetch_item(Tile<T>& tile) {
    const Problem& problem = work.problem;
    const int slices = problem.extents.n_slices(), pairs = work.scan.reads_queries(), both = slices << pairs;
    const int early = item - 1, late = item - 3 - both;
    if (item == 0) {
      rows = work.rows(k);
      mover.fetch_factors(reinterpret_cast<Factors&>(tile), work.record(k, slice.head));
    } else if (early == both) {
      mover.fetch_inputs(tile, slice.column(problem.extents), rows);
    } else if (early == both + 1) {
      mover.fetch_inverse(tile, work.record(k, slice.head));
    } else {
      const bool queries = pairs && (late < 0 ? early % 2 == 0 : late < slices);
      const int s = late < 0 ? early >> pairs : late < slices ? late : late - slices;
      mover.fetch_slice(tile, queries ? problem.queries : problem.keys, s, rows);
    }
    if (++item == 3 + 2 * both) item = 0, ++k;
  }

  const ScanWork& work;
  const HeadSlice slice;
  StreamMemory<T>& memory;
  const TileMover<T> mover{work};
  int k = 0, item = 0;  // the next to fetch
  Rows rows = {};
  int last = kDepth - 1;
};

// Scans one head slice. Weights has the equations.
template <typename T, int kSlices, typename Mma>
class StreamedScan {
 public:
  __device__ __forceinline__ StreamedScan(const ScanWork& work, WarpTile<float> (&state)[kSlices])
      : work(work), state(state) {}

  __device__ __forceinline__ void run() {
    const TileMover<T> mover(work);
    slice.load_state(state, work);
#pragma unroll 1
    for (int k = 0; k < work.chunks; ++k) {
      advance(k);
      mover.store_outputs(memory.spare, slice.column(work.problem.extents), work.rows(k));
    }
    slice.store_state(state, work);
  }

 private:
  // Where products take many instructions, unrolling the slices would only lengthen the build.
  static constexpr bool kUnrolls = sizeof(T) == 2 && (kSlices == 2 || std::is_same_v<Mma, Wgmma>);

  // Advances the state over the k-th chunk, and leaves the outputs in the spare tile.
  __device__ __forceinline__ void advance(int k) {
    const Factors& factors = reinterpret_cast<const Factors&>(stream.next());
    if (threadIdx.x < kChunk) weigh(weights, factors, threadIdx.x, work);
    WarpTile<float> x = read_and_score(k);

    // Solve the triangular system.
    const Yield yield = work.scan.yield;
    WarpTile<T> operand = load_warp_tile<kTransposed>(stream.next(), warp_tile_row()), outputs;
    if (yield == Yield::kGradients) {
      x = weighted<float>(x, weights.read);
      add_product<kTransposed>(x, operand, memory.spare);
      add_product<kAsStored>(x, weighted<T>(x, weights.beta), stream.next());
      outputs = weighted<T>(x, weights.held);
      operand = weighted<T>(operand, weights.query);
    } else {
      weigh_and_add(x, weights.read, operand);
      add_product<kTransposed>(x, weighted<T>(x, weights.beta), stream.next());
      outputs = round_to<T>(x);
    }
    const WarpTile<T> written = weighted<T>(x, weights.write);

    if (yield == Yield::kOutputs) {
      x = {};
      each_slice([&](int, WarpTile<float>& part) { add_product<kAsStored>(x, round_to<T>(part), stream.next()); });
      x = weighted<float>(x, weights.query);
      add_product<kAsStored>(x, outputs, memory.spare);
      outputs = round_to<T>(x);
    }
    __syncthreads();  // no warp still reads the scores
    store_warp_tile<kTransposed>(outputs, memory.spare, warp_tile_row());

    // Write to the state: backwards with the queries, and then always with the keys.
    each_element(state, [kept = weights.kept](float& value) { value *= kept; });
#pragma unroll 1
    for (int left = yield == Yield::kGradients ? 2 : 1; left > 0; --left) {
      if (left == 1) operand = written;
      each_slice([&](int, WarpTile<float>& part) { add_product<kTransposed>(part, operand, stream.next()); });
    }
  }

  // Returns state * transpose(keys). On the way it stores the checkpoint, and leaves the scores in the spare tile.
  __device__ __forceinline__ WarpTile<float> read_and_score(int k) {
    Tile<T>* const checkpoint = slice.checkpoint<T>(work, k);
    const bool scores = work.scan.reads_queries();
    WarpTile<float> read = {}, g = {};
    QueryNorms norms;
    each_slice([&](int s, WarpTile<float>& part) {
      const Tile<T>* tile = &stream.next();
      if (scores) {
        const WarpTile<T> queries = load_warp_tile<kAsStored>(*tile, warp_tile_row());
#pragma unroll
        for (const Fragment<T>& fragment : queries.fragments) norms.add(fragment);
        tile = &stream.next();
        add_product<kAsStored>(g, queries, *tile);
      }
      const WarpTile<T> rounded = round_to<T>(part);
      if (checkpoint) {
        stage_checkpoint(rounded, memory.spare);
        store_checkpoint(memory.spare, checkpoint[s]);
      }
      add_product<kAsStored>(read, rounded, *tile);
    });
    if (scores) {
      const float2 scales = norms.scales(work.problem);
      __syncwarp();
      write_scores(memory.spare, weights, g, scales);
      keep_query_scales(work, k, slice, scales);
    }
    return read;
  }

  // Calls f(s, state[s]) for each slice of `n`. A loop cannot index registers, so the slices take turns in state[0].
  template <typename F>
  __device__ __forceinline__ void each_slice(F f) {
#pragma unroll(kUnrolls ? kSlices : 1)
    for (int s = 0; s < kSlices; ++s) {
      WarpTile<float> part = state[0];
      if (s < work.problem.extents.n_slices()) f(s, part);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) state[i] = i + 1 < kSlices ? state[(i + 1) % kSlices] : part;
    }
  }

  template <Layout kLayout>
  __device__ __forceinline__ static void add_product(WarpTile<float>& d, WarpTile<T> a, const Tile<T>& b) {
    Mma::begin(d, a);
    Mma::template multiply<kLayout>(d, a, b, true);
    Mma::commit();
    Mma::wait(d);
  }

  const ScanWork& work;
  WarpTile<float> (&state)[kSlices];
  const HeadSlice slice{work.problem.extents, uint32_t(work.first_head_slice)};
  StreamMemory<T>& memory = *reinterpret_cast<StreamMemory<T>*>(shared_memory());
  Weights& weights = memory.weights;
  TileStream<T, Mma> stream{work, slice, memory};
};

// Grid: a block for each scan, sequence and head slice.
// Warps: one warpgroup, whose accumulators hold up to `kSlices` slices of the state. It makes its own copies and
// scores. Shared memory: StreamMemory.
template <typename T, int kSlices, typename Mma>
__global__ void __launch_bounds__(kWarpgroup) delta_streamed_chunk_scan(const __grid_constant__ ScanParams params) {
  if constexpr (Mma::kAvailable) {
    const ScanWork work(params, 1);
    WarpTile<float> state[kSlices];
    StreamedScan<T, kSlices, Mma>(work, state).run();
  }
}

}  // namespace

void streamed_chunk_scan(const ScanParams& params, const Device& device) {
  dispatch(params.problem.dtype, [&]<typename T>(T) {
    static_assert(sizeof(StreamMemory<T>) <= kPortableSharedBytes);
    const Grid grid = {ScanWork::blocks(params, 1), kWarpgroup, sizeof(StreamMemory<T>)};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) return launch(delta_streamed_chunk_scan<T, 4, Wgmma>, grid, device, params);
    }
    const bool narrow = params.problem.extents.n_slices() <= 2;
    launch(narrow ? delta_streamed_chunk_scan<T, 2, MmaSync> : delta_streamed_chunk_scan<T, 4, MmaSync>, grid, device,
           params);
  });
}

}  // namespace jax_ssm::delta
