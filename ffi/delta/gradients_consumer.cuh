// The consumers of the gradient kernel. Side 0 takes dY and makes dq, and side 1 takes W and makes dk. A side's
// "vectors" are its rows of q or of k.
#pragma once

#include "delta/gradients_scores.cuh"

namespace jax_ssm::delta {

template <typename T, typename Mma, int kSlices>
class GradientConsumer {
 public:
  __device__ __forceinline__ GradientConsumer(const GradientPass& pass, int side) : pass(pass), side(side) {}

  // A whole warpgroup calls this.
  __device__ __forceinline__ void run() {
    for (wait_for_tokens(); header().group >= 0; next_tokens()) {
      Accumulators sums = {};
      WarpTile<float> d_scores = {};
      const WarpTile<float> scores = start_job();
      LaneTerms terms = {};
      for (int left = extents.head_slices_per_group(), p_slice = 0;; next_tokens()) {
        sum_within(scores, d_scores, terms);
        sum_across(sums, terms);
        if (++p_slice == extents.p_slices()) finish_head(terms), p_slice = 0, terms = {};
        if (--left == 0) break;
      }
      store_vectors(sums, add_within(sums, d_scores));
    }
  }

 private:
  static constexpr bool kKeeps = kKeepsVectors<Mma, kSlices>;

  // The gradient of the normalized vectors.
  using Accumulators = WarpTile<float>[kSlices];

  // Reads the vectors and their norms, and multiplies them with the keys.
  __device__ __forceinline__ WarpTile<float> start_job() {
    const Factors& factors = header().factors;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = own_row(i);
      reciprocal_norm[i] = side == 0 ? factors.query_scale[row] * pass.inverse_scale : factors.key_scale[row];
    }
    if constexpr (kKeeps) sync_consumers();  // no warp still reads the previous job's vectors
    WarpTile<float> scores = {};
    for_each_slice([&](int s) {
      const StateStage<T>& stage = wait_for_states();
      Mma::publish();
      Mma::begin(scores);
      Mma::template multiply<kAsStored>(scores, stage.tiles[side], stage.tiles[1], true);
      Mma::commit();
      if constexpr (kKeeps) {
        const WarpTile<T> own = load_warp_tile<kAsStored>(stage.tiles[side], warp_tile_row());
        store_warp_tile<kAsStored>(own, kept(s).tiles[side], warp_tile_row());
      }
      Mma::wait(scores);
      release_states();
    });
    normalize_scores(scores, reciprocal_norm, factors);
    return scores;
  }

  // The factor of a row of this side's cotangents. It makes scale * dY, or -dV.
  __device__ __forceinline__ float weight(int i) const {
    const Factors& factors = header().factors;
    return side == 0 ? params.scale : -factors.beta[own_row(i)] * ptx::reciprocal(factors.held[own_row(i)]);
  }

  __device__ __forceinline__ void sum_within(const WarpTile<float>& scores, WarpTile<float>& d_scores,
                                             LaneTerms& terms) const {
    const TokenStage<T>& stage = tokens();
    if (side == 0) {
      const float2 d_beta = row_products<kAsStored>(stage.cotangents[1], stage.residuals);
      terms.other[0] += d_beta.x, terms.other[1] += d_beta.y;
    }
    const WarpTile<float> product = multiply<kAsStored>(stage.cotangents[side], stage.residuals);
    through_decays(product, scores, side, {weight(0), weight(1)}, header().factors, d_scores, terms);
  }

  // Adds the gradients that pass through S and S'.
  __device__ __forceinline__ void sum_across(Accumulators& sums, LaneTerms& terms) {
    const Factors& factors = header().factors;
    float from_start[2], to_end[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float high = factors.high[own_row(i)], low = factors.low[own_row(i)];
      from_start[i] = weight(i) * ptx::exp2(high + low);
      to_end[i] =
          factors.beta[own_row(i)] * ptx::exp2((factors.high[kChunk - 1] - high) + (factors.low[kChunk - 1] - low));
    }
    for_each_slice([&](int s) {
      const WarpTile<T> own = kKeeps ? WarpTile<T>{} : vectors(s);
      const StateStage<T>& stage = wait_for_states();
      const auto add = [&](const Tile<T>& left, const Tile<T>& state, const float (&factor)[2], float (&dots)[2]) {
        const WarpTile<float> product = multiply<kTransposed>(left, state);
        accumulate(product, factor, kKeeps ? vectors(s) : own, sums[s], dots);  // loading late saves registers
      };
      add(tokens().cotangents[side], stage.tiles[0], from_start, terms.read);
      if (side == 0) {
        const float2 passed = row_products<kAsStored>(stage.tiles[0], stage.tiles[1]);
        terms.passed += passed.x + passed.y;
      } else {
        add(tokens().residuals, stage.tiles[1], to_end, terms.other);
      }
      release_states();
    });
  }

  // Adds `product`, with a factor for each row, to `sum`, and its dot product with each normalized vector to `dots`.
  __device__ __forceinline__ void accumulate(const WarpTile<float>& product, const float (&factor)[2],
                                             const WarpTile<T>& own, WarpTile<float>& sum, float (&dots)[2]) const {
    float2 parts[2] = {};
    for_each_pair([&](int j, int i) {
      const float2 value = product.pair(j, i), vector = unpack<T>(own.pair(j, i));
      float2& total = sum.pair(j, i);
      total = {total.x + factor[i] * value.x, total.y + factor[i] * value.y};
      parts[i] = {parts[i].x + vector.x * value.x, parts[i].y + vector.y * value.y};
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) dots[i] += factor[i] * reciprocal_norm[i] * (parts[i].x + parts[i].y);
  }

  // Side 0 has less to do, so one of its warps adds up the terms.
  __device__ __forceinline__ void finish_head(const LaneTerms& own) {
    HeadTerms& terms = control().terms[turn ^= 1];
    store_terms(own, side, terms);
    sync_consumers();
    if (threadIdx.x < 32) store_head_gradients(params, header(), terms);
  }

  // Adds the gradients that pass through the scores, and returns the lane's part of each vector's dot product with its
  // gradient. Both sides have finished reading the token stage, so its tiles can take the transposes of dP and dA.
  __device__ __forceinline__ float2 add_within(Accumulators& sums, const WarpTile<float>& d_scores) {
    Tile<T>&for_queries = tokens().residuals, &upper_triangle = tokens().cotangents[1];
    WarpTile<T> for_keys;
    for_each_pair([&](int j, int i) {
      const float2 value = d_scores.pair(j, i);
      for_keys.pair(j, i) = pack<T>({value.x * reciprocal_norm[i], value.y * reciprocal_norm[i]});
    });
    store_warp_tile<kTransposed>(for_keys, side == 0 ? for_queries : upper_triangle, warp_tile_row());
    Mma::publish();
    sync_consumers();

    // A key is on both sides of A, so side 1 adds the transpose. The two triangles do not overlap.
    for_keys = {};
    if (side == 1) for_keys = load_warp_tile<kAsStored>(upper_triangle, warp_tile_row());
    for_each_pair([&](int j, int i) {
      const float2 keys = weights_at(header().factors.key_scale, j);
      const float2 lower = d_scores.pair(j, i), upper = unpack<T>(for_keys.pair(j, i));
      for_keys.pair(j, i) = pack<T>({lower.x * keys.x + upper.x, lower.y * keys.y + upper.y});
    });

    float2 dots[2] = {};
    for_each_slice([&](int s) {
      const StateStage<T>& stage = wait_for_vectors(s);
      if constexpr (!kKeeps) Mma::publish();
      Mma::begin(sums[s], for_keys);
      Mma::template multiply<kTransposed>(sums[s], for_keys, stage.tiles[1], true);
      Mma::commit();
      Mma::wait(sums[s], for_keys);
      if (side == 1) {
        Mma::begin(sums[s]);
        Mma::template multiply<kTransposed>(sums[s], for_queries, stage.tiles[0], true);
        Mma::commit();
        Mma::wait(sums[s]);
      }
      const WarpTile<T> own = load_warp_tile<kAsStored>(stage.tiles[side], warp_tile_row());
      release_vectors();
      for_each_pair([&](int j, int i) {
        const float2 vector = unpack<T>(own.pair(j, i)), sum = sums[s].pair(j, i);
        dots[i] = {dots[i].x + vector.x * sum.x, dots[i].y + vector.y * sum.y};
      });
    });
    return {dots[0].x + dots[0].y, dots[1].x + dots[1].y};
  }

  // Takes the gradient through the normalization. A warp stores it by way of its own rows of a tile, in whole rows.
  __device__ __forceinline__ void store_vectors(const Accumulators& sums, float2 dots) {
    float along[2] = {warp_sum(dots.x, 4), warp_sum(dots.y, 4)};
#pragma unroll
    for (int i = 0; i < 2; ++i) along[i] = params.normalize ? along[i] * reciprocal_norm[i] * reciprocal_norm[i] : 0.f;
    Tile<T>& tile = tokens().cotangents[side];
    T* const results = static_cast<T*>(side == 0 ? params.d_queries : params.d_keys) + header().group * extents.n;
    const int first_row = warp_tile_row() + lane_id() / 8;
    Rows rows;
#pragma unroll
    for (int r = 0; r < 4; ++r) rows.indices[r] = header().tokens[first_row + 4 * r];

    for_each_slice([&](int s) {
      WarpTile<T> own = vectors(s);
      for_each_pair([&](int j, int i) {
        const float2 vector = unpack<T>(own.pair(j, i)), sum = sums[s].pair(j, i);
        own.pair(j, i) = pack<T>(
            {reciprocal_norm[i] * (sum.x - along[i] * vector.x), reciprocal_norm[i] * (sum.y - along[i] * vector.y)});
      });
      __syncwarp();
      store_warp_tile<kAsStored>(own, tile, warp_tile_row());
      __syncwarp();
      const int column = s * kTile + moved_column();
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const auto octet = Vector<T, 8>::load(tile.at(first_row + 4 * r, moved_column()));
        if (rows.indices[r] < 0 || column >= extents.n) continue;
        store_whole(octet, rows.find(r, results + column, extents.groups * extents.n * sizeof(T)));
      }
    });
  }

  // Float32 has no registers for the accumulators anyway, so its loop stays rolled and they stay in local memory.
  template <typename F>
  __device__ __forceinline__ void for_each_slice(F f) const {
#pragma unroll(sizeof(T) == 2 ? kSlices : 1)
    for (int s = 0; s < kSlices; ++s) {
      if (s == 0 || s * kTile < extents.n) f(s);
    }
  }

  template <Layout kLayout>
  __device__ __forceinline__ static WarpTile<float> multiply(const Tile<T>& a, const Tile<T>& b) {
    WarpTile<float> product;
    Mma::begin();
    Mma::template multiply<kLayout>(product, a, b, false);
    Mma::commit();
    Mma::wait(product);
    return product;
  }

  // Slice `s` of q and k. Unless they are kept, each call takes an item from the pipeline.
  __device__ __forceinline__ const StateStage<T>& wait_for_vectors(int s) const {
    return kKeeps ? kept(s) : wait_for_states();
  }

  __device__ __forceinline__ void release_vectors() {
    if constexpr (!kKeeps) release_states();
  }

  // The same, for this warp's own rows.
  __device__ __forceinline__ WarpTile<T> vectors(int s) {
    const WarpTile<T> own = load_warp_tile<kAsStored>(wait_for_vectors(s).tiles[side], warp_tile_row());
    release_vectors();
    return own;
  }

  __device__ __forceinline__ void wait_for_tokens() const {
    control().tokens.consumer_wait(token_item);
    Mma::publish();
  }

  __device__ __forceinline__ void next_tokens() {
    control().tokens.consumer_release(token_item);
    token_item.advance(pass.token_stages);
    wait_for_tokens();
  }

  __device__ __forceinline__ const StateStage<T>& wait_for_states() const {
    control().states.consumer_wait(state_item);
    return memory.states(state_item.stage);
  }

  __device__ __forceinline__ void release_states() {
    control().states.consumer_release(state_item);
    state_item.advance(pass.state_stages);
  }

  __device__ __forceinline__ static void sync_consumers() { ptx::barrier(1, kGradientConsumerThreads); }

  __device__ __forceinline__ GradientControl& control() const { return memory.control(); }
  __device__ __forceinline__ const TokenHeader& header() const { return control().headers[token_item.stage]; }
  __device__ __forceinline__ TokenStage<T>& tokens() const { return memory.tokens(token_item.stage); }
  __device__ __forceinline__ StateStage<T>& kept(int s) const { return memory.states(pass.state_stages + s); }

  const GradientPass& pass;
  const int side;
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  const GradientMemory<T> memory = {pass.token_stages, shared_memory()};
  PipelineState token_item, state_item;
  int turn = 0;  // which HeadTerms were used last
  float reciprocal_norm[2];
};

}  // namespace jax_ssm::delta
