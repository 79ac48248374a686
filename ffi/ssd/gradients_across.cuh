// The gradients that cross a chunk's borders. Side 0 sums d_y * state into d_C, and side 1 x * d_state into d_B.
#pragma once

#include "common/any_vector.cuh"
#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// The log-decay between a position and one side's border of its chunk: the start for side 0, and the end for side 1.
struct ToBorder {
  float high, low;
  float delta;  // the input's weight, which only side 1 has

  __device__ __forceinline__ ToBorder(const Decays& decays, int place, int side)
      : high(decays.high[place]), low(decays.low[place]), delta(decays.delta[place]) {
    const float to_end = decays.high[kChunk - 1] - high, low_to_end = decays.low[kChunk - 1] - low;
    high = side ? to_end : high, low = side ? low_to_end : low, delta = side ? delta : 1.f;
  }

  __device__ __forceinline__ float decay() const { return ptx::exp2(high + low); }

  // The same, and on through a whole other chunk.
  __device__ __forceinline__ float decay_through(const Decays& other) const {
    return ptx::exp2((high + other.high[kChunk - 1]) + (low + other.low[kChunk - 1]));
  }
};

// A warp's rows of a factor, with their columns in the order of a checkpoint's.
template <typename T>
__device__ __forceinline__ WarpTile<T> load_permuted(const Tile<T>& tile) {
  WarpTile<T> permuted;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    Vector<T, 8> values;
#pragma unroll
    for (int e = 0; e < 8; e += Tile<T>::kVector) {
      reinterpret_cast<uint4*>(&values)[e / Tile<T>::kVector] =
          *reinterpret_cast<const uint4*>(tile.at(warp_tile_row() + fragment_row(k % 2), octet_column(k / 2) + e));
    }
    set_octet(permuted, k / 2, k % 2, values);
  }
  return permuted;
}

// One side's warpgroup. The far one also takes the terms between the chunk and its partner, and the near one the
// products of the two states and of d_y and x.
template <typename T, typename Mma, bool kFar>
class SideConsumer {
 public:
  __device__ __forceinline__ explicit SideConsumer(const GradientPass& pass) : pass(pass) {}

  __device__ __forceinline__ void run() {
    PipelineState item;
    take_factors(await_item<Mma>(memory, item));
#pragma unroll 1
    for (int k = 0;; ++k) {
      memory.pipeline.consumer_release(item);
      item.advance(pass.stages);
      GradientStage<T>& stage = await_item<Mma>(memory, item);
      if (k == uniform(work.head_slices)) return store(stage), memory.pipeline.consumer_release(item);
      add_head_slice(stage, stage.decays, stage.terms);
      if constexpr (!kFar) multiply_sides(stage, stage.decays, stage.terms, k);
    }
  }

 private:
  static constexpr int kSlices = GradientStage<T>::kSlices, kSpan = GradientStage<T>::kSpan;

  __device__ __forceinline__ bool reaches_partner() const { return kFar && paired; }
  __device__ __forceinline__ static int row(int i) { return warp_tile_row() + fragment_row(i); }

  __device__ __forceinline__ void take_factors(const GradientStage<T>& stage) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) factor[s] = load_permuted(stage.states[side][s]);
    if (reaches_partner()) multiply_factors<Mma>(memory.g[kSpan - 1], stage.states[side], stage.tokens);
  }

  __device__ __forceinline__ void add_head_slice(const GradientStage<T>& stage, const Decays (&decays)[2],
                                                 SlopeTerms& terms) {
    WarpTile<float> product;
    float scale[2], dots[2] = {};
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (s > 0 && s >= slices) break;
      start<kTransposed>(product, stage.tokens[side], stage.states[side][s]);
#pragma unroll
      for (int i = 0; i < 2 && s == 0; ++i) {
        const ToBorder own(decays[0], row(i), side);
        scale[i] = own.delta * (reaches_partner() ? own.decay_through(decays[1]) : own.decay());
      }
      if (s == 0 && reaches_partner()) weigh_partner(decays[1]);
      Mma::wait(product);
      for_each_pair([&](int j, int i) {
        if constexpr (sizeof(T) == 2) ptx::pin(factor[s].pair(j, i));  // or its unpacked form would fill the registers
        const float2 value = product.pair(j, i), own = unpack<T>(factor[s].pair(j, i));
        float2& total = accumulator[s].pair(j, i);
        total = {fmaf(scale[i], value.x, total.x), fmaf(scale[i], value.y, total.y)};
        dots[i] += fmaf(own.x, value.x, own.y * value.y);
        ptx::pin(total.x), ptx::pin(total.y);  // or this product would outlive the start of the next
      });
    }

    // From here on a lane has one row: row(0) if it is even, and else row(1).
    const ToBorder own(decays[0], row(lane_id() % 2), side);
    float across;
    if (reaches_partner()) {
      start<kAsStored>(product, stage.tokens[side], stage.tokens[kSpan]);
      across = own.decay_through(decays[1]) * row_sum(dots);
      if (lane_id() % 4 < 2) terms.beyond[row(lane_id() % 2)] = across * own.delta;
      const float to_border = own.decay(), mine = to_border * own.delta, other = __shfl_xor_sync(~0u, mine, 1);
      scale[0] = lane_id() % 2 ? other : mine, scale[1] = lane_id() % 2 ? mine : other;
      Mma::wait(product);
      across += to_border * add_partner(product, scale);
    } else {
      across = own.decay() * row_sum(dots);
    }
    if (lane_id() % 4 >= 2) return;
    terms.across[side][row(lane_id() % 2)] = across;
    if (side == 1) terms.delta[row(lane_id() % 2)] = own.delta;
  }

  template <Layout kLayout>
  __device__ __forceinline__ static void start(WarpTile<float>& product, const Tile<T>& a, const Tile<T>& b) {
    Mma::begin();
    Mma::template multiply<kLayout>(product, a, b, false);
    Mma::commit();
  }

  // Sums parts[i] over the four lanes of row(i), where i is the lane's parity.
  __device__ __forceinline__ static float row_sum(const float (&parts)[2]) {
    const bool odd = lane_id() % 2;
    const float half = (odd ? parts[1] : parts[0]) + __shfl_xor_sync(~0u, odd ? parts[0] : parts[1], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }

  // A decay between two chunks is the product of one for each, from its position to their common border.
  __device__ __forceinline__ void weigh_partner(const Decays& partner) const {
    __syncwarp();
#pragma unroll
    for (int place = lane_id(); place < kChunk; place += 32) {
      const ToBorder theirs(partner, place, 1 - side);
      memory.partner_weights[warp_tile_row() / 16][place] = theirs.delta * theirs.decay();
    }
    __syncwarp();
  }

  // Given the products of this side's tokens with the partner's, adds to d_partner_g and returns a row's sum of W.
  __device__ __forceinline__ float add_partner(const WarpTile<float>& product, const float (&scale)[2]) {
    float dots[2] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float2 weights = weights_at(memory.partner_weights[warp_tile_row() / 16], j);
      float2 g[2];
      memory.g[kSpan - 1].load(j, g);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 value = {product.pair(j, i).x * weights.x, product.pair(j, i).y * weights.y};
        float2& total = d_partner_g.pair(j, i);
        total = {fmaf(scale[i], value.x, total.x), fmaf(scale[i], value.y, total.y)};
        dots[i] = fmaf(value.x, g[i].x, fmaf(value.y, g[i].y, dots[i]));
      }
    }
    return row_sum(dots);
  }

  // Two partners each take one slice of the states.
  __device__ __forceinline__ void multiply_sides(const GradientStage<T>& stage, const Decays (&decays)[2],
                                                 SlopeTerms& terms, int k) const {
    float passed = 0.f;
#pragma unroll 1
    for (int s = paired ? place : 0; s < slices; s += paired ? kSpan : 1) {
      const float2 rows = row_products<kAsStored>(stage.states[0][s], stage.states[1][s]);
      passed += rows.x + rows.y;
    }
    const ToBorder whole(decays[0], kChunk - 1, 0);
    passed = warp_sum(passed, 4) * (paired ? whole.decay_through(decays[1]) : whole.decay());
    const int part = threadIdx.x % kWarpgroup / 4;
    if (lane_id() % 4 == 0) terms.passed[part] = passed;

    if (!params.d_skip || work.part > 0) return;
    const float2 d_skip = row_products<kTransposed>(stage.tokens[0], stage.tokens[1]);
    if (params.skip_per_channel) {
      const float channel = row_sum({d_skip.x, d_skip.y});
      if (float* target = work.d_skip<T>(params, k, row(lane_id() % 2)); target && lane_id() % 4 < 2) *target = channel;
    } else if (const float total = warp_sum(d_skip.x + d_skip.y, 4); lane_id() % 4 == 0) {
      terms.skip[part] = total;
    }
  }

  // The epilogue adds the gradients that pass through G. Their factors must be permuted as the accumulators are.
  __device__ __forceinline__ void store(GradientStage<T>& stage) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      store_warp_tile<kAsStored>(factor[s], stage.states[side][s], warp_tile_row());
      if (kFar || !paired) continue;
      const WarpTile<T> theirs = load_permuted(stage.tokens[s]);
      __syncwarp();
      store_warp_tile<kAsStored>(theirs, stage.tokens[s], warp_tile_row());
    }
    Mma::publish();
    sync_consumers();
    const Tile<T>& d_g = stage.tokens[kSpan];
    add_product(
        side ? load_warp_tile<kTransposed>(d_g, warp_tile_row()) : load_warp_tile<kAsStored>(d_g, warp_tile_row()),
        stage.states[1 - side]);
    if (reaches_partner()) add_product(round_to<T>(d_partner_g), stage.tokens);

    // The gradients are [token, head split, g, n].
    const Extents& extents = params.extents;
    int tokens[2];
    work.chunk.find_tokens(row(0), 8, tokens);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t first =
          ((int64_t{tokens[i]} * params.head_splits + work.head_split) * extents.groups + work.group) * extents.n;
#pragma unroll
      for (int half = 0; half < 2 * kSlices; ++half) {
        const int column = work.part * kSlices * kTile + octet_column(half);
        float values[8];
        octet(accumulator[half / 2], half % 2, i).to(values);
        if (tokens[i] >= 0 && column < extents.n) AnyVector<8>::store(params.d_factors[side], first + column, values);
      }
    }
  }

  __device__ __forceinline__ void add_product(WarpTile<T> left, const Tile<T>* right) {
    Mma::begin(accumulator, left);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) Mma::template multiply<kTransposed>(accumulator[s], left, right[s], true);
    Mma::commit();
    Mma::wait(accumulator);
  }

  const GradientPass& pass;
  const GradientParams& params = pass.params;
  GradientMemory<T>& memory = GradientMemory<T>::get();
  const GradientWork& work = memory.work;
  const int place = blockIdx.x % kSpan, side = kFar ? 1 - place : place;
  const int slices = uniform(work.slices<T>(params.extents));
  const bool paired = kSpan > 1 && uniform(work.paired);
  WarpTile<T> factor[kSlices];
  WarpTile<float> accumulator[kSlices] = {}, d_partner_g = {};
};

}  // namespace jax_ssm::ssd
