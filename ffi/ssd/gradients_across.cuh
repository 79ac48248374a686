// The gradients that cross a chunk's borders. Side 0 sums d_y * state into d_C, and side 1 x * d_state into d_B.
#pragma once

#include "common/any_vector.cuh"
#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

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
// product of the two states, and any of d_y and x.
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
      add_head_slice(stage);
      if constexpr (!kFar) multiply_sides(stage, k);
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

  __device__ __forceinline__ void add_head_slice(GradientStage<T>& stage) {
    const ChunkWeights& weights = stage.weights;
    WarpTile<float> product;
    float delta[2], decay[2], scale[2];
    float2 dots[2] = {};
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (s > 0 && s >= slices) break;
      start<kTransposed>(product, stage.tokens[side], stage.states[side][s]);
#pragma unroll
      for (int i = 0; i < 2 && s == 0; ++i) {
        delta[i] = side ? weights.decays.delta[row(i)] : 1.f, decay[i] = weights.to_state[side][row(i)];
        scale[i] = delta[i] * decay[i];
      }
      Mma::wait(product);
      for_each_pair([&](int j, int i) {
        if constexpr (sizeof(T) == 2) ptx::pin(factor[s].pair(j, i));  // or its unpacked form would fill the registers
        const float2 value = product.pair(j, i), own = unpack<T>(factor[s].pair(j, i));
        float2& total = accumulator[s].pair(j, i);
        total = {fmaf(scale[i], value.x, total.x), fmaf(scale[i], value.y, total.y)};
        dots[i] = {fmaf(own.x, value.x, dots[i].x), fmaf(own.y, value.y, dots[i].y)};
        ptx::pin(total.x), ptx::pin(total.y);  // or this product would outlive the start of the next
      });
    }

    if (reaches_partner()) start<kAsStored>(product, stage.tokens[side], stage.tokens[kSpan]);
    float across[2] = {decay[0] * (dots[0].x + dots[0].y), decay[1] * (dots[1].x + dots[1].y)};
    const int own_row = row(lane_id() % 2);
    const float own_delta = lane_id() % 2 ? delta[1] : delta[0];
    float sum = row_sum(across);
    if (kFar && lane_id() % 4 < 2) stage.terms.beyond[own_row] = sum * own_delta;
    if constexpr (kFar) Mma::wait(product);
    if (reaches_partner()) sum += add_partner(product, weights, delta);
    if (lane_id() % 4 >= 2) return;
    stage.terms.across[side][own_row] = sum;
    if (side == 1) stage.terms.delta[own_row] = own_delta;
  }

  template <Layout kLayout>
  __device__ __forceinline__ static void start(WarpTile<float>& product, const Tile<T>& a, const Tile<T>& b) {
    Mma::begin();
    Mma::template multiply<kLayout>(product, a, b, false);
    Mma::commit();
  }

  // Given the products of this side's tokens with the partner's, adds to d_partner_g and returns a row's sum of W.
  __device__ __forceinline__ float add_partner(const WarpTile<float>& product, const ChunkWeights& weights,
                                               const float (&delta)[2]) {
    const float decay[2] = {weights.to_border[0][row(0)], weights.to_border[0][row(1)]};
    const float scale[2] = {decay[0] * delta[0], decay[1] * delta[1]};
    float2 dots[2] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float2 theirs = weights_at(weights.to_border[1], j);
      float2 g[2];
      memory.g[kSpan - 1].load(j, g);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 value = {product.pair(j, i).x * theirs.x, product.pair(j, i).y * theirs.y};
        float2& total = d_partner_g.pair(j, i);
        total = {fmaf(scale[i], value.x, total.x), fmaf(scale[i], value.y, total.y)};
        dots[i] = {fmaf(value.x, g[i].x, dots[i].x), fmaf(value.y, g[i].y, dots[i].y)};
      }
    }
    return row_sum({decay[0] * (dots[0].x + dots[0].y), decay[1] * (dots[1].x + dots[1].y)});
  }

  // Two partners each take one slice of the states.
  __device__ __forceinline__ void multiply_sides(GradientStage<T>& stage, int k) const {
    const int part = threadIdx.x % kWarpgroup / 4;
    float passed = 0.f;
#pragma unroll 1
    for (int s = paired ? place : 0; s < slices; s += paired ? kSpan : 1) {
      const float2 rows = row_products<kAsStored>(stage.states[0][s], stage.states[1][s]);
      passed += rows.x + rows.y;
    }
    passed = warp_sum(passed, 4) * stage.weights.kept;
    if (lane_id() % 4 == 0) stage.terms.passed[part] = passed;

    if ((kSkipFromScores<T> && !params.skip_per_channel) || !work.d_skip) return;
    const float2 channels = row_products<kTransposed>(stage.tokens[0], stage.tokens[1]);
    if (params.skip_per_channel) {
      const float channel = row_sum({channels.x, channels.y});
      if (float* target = work.d_skip_of_row(params.extents, k, row(lane_id() % 2)); target && lane_id() % 4 < 2)
        *target = channel;
    } else if (const float skip = warp_sum(channels.x + channels.y, 4); lane_id() % 4 == 0) {
      stage.terms.skip[part] = skip;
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
  const int place = GradientWork::place<T>(), side = kFar ? 1 - place : place;
  const int slices = uniform(work.slices<T>(params.extents));
  const bool paired = kSpan > 1 && uniform(work.paired);
  WarpTile<T> factor[kSlices];
  WarpTile<float> accumulator[kSlices] = {}, d_partner_g = {};
};

}  // namespace jax_ssm::ssd
