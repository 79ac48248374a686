// The forward pass on any card, with mma.sync, after Dao, "FlashAttention-2".
//
// Grid: a block for each tile of queries of one head. It takes the tile's runs in turn, and their keys 64 at a time.
//
// Warps: four, all alike. Each owns 32 queries for heads of up to 128 features, and 16 for wider ones.
//
// Shared memory: the queries, 64 keys and 64 values, which is at most 96 KiB. The values are copied while the scores
// are computed, and the next keys while the values are summed.
#include "common/launch.cuh"
#include "flash_attention/forward.cuh"

namespace jax_ssm::flash_attention {
namespace {

constexpr int kThreads = 128;

struct PortableParams : ForwardParams {
  TileOrder order;
};

// Heads have up to `kWidth` tiles of features. A warp has 16 queries in each of `kHeight` tiles.
template <typename T, int kWidth>
struct PortableStorage {
  static constexpr int kHeight = kWidth <= 2 ? 2 : 1;
  Tile<T> queries[kHeight][kWidth], keys[kWidth], values[kWidth];
};

// Computes the run of queries that starts at `place`, and has at most `count` of them. Returns how many it has.
template <typename T, int kWidth>
__device__ __forceinline__ int attend(const PortableParams& p, TileOrder::Place place, int count) {
  auto& shared = *reinterpret_cast<PortableStorage<T, kWidth>*>(shared_memory());
  constexpr int kHeight = PortableStorage<T, kWidth>::kHeight;
  const Inputs& in = p.in;
  const auto keys_of = [&](int query) { return range_of(in.queries, in.keys, place.row, place.token + query); };
  const auto own_query = [](int m, int i) { return m * kTile + threadIdx.x / 32 * 16 + fragment_row(i); };
  const Run run = find_run(count, keys_of);
  const int group = place.head / in.heads_per_group(), warp_row = threadIdx.x / 32 * 16;
  const auto wanted_from = [&](int key) { return real_tokens(in.keys, place.row, key) & tokens_within(run.keys, key); };
  const auto copy = [&](Tile<T>(&tiles)[kWidth], const void* array, int key, uint64_t wanted) {
    copy_tiles<kThreads>(tiles, array, in, in.keys, place.row, key, group, wanted, threadIdx.x);
    ptx::commit_copies();
  };

  OnlineSoftmax softmax[kHeight];
  Fragment<float> sums[kHeight][4 * kWidth] = {};
  const Scale scale(in.scale);
  uint64_t wanted = wanted_from(run.keys.low);
  if (!run.keys.empty()) {
#pragma unroll
    for (int m = 0; m < kHeight; ++m) {
      copy_tiles<kThreads>(shared.queries[m], in.q, in, in.queries, place.row, place.token + m * kTile, place.head,
                           tokens_within({0, run.tokens}, m * kTile), threadIdx.x);
    }
    copy(shared.keys, in.k, run.keys.low, wanted);
  }

#pragma unroll 1
  for (int left = run.keys.high - run.keys.low; left > 0; left -= kTile) {
    const int key = run.keys.high - left;
    const uint64_t present = wanted;
    wanted = left > kTile ? wanted_from(key + kTile) : 0;
    ptx::wait_copies<0>();
    __syncthreads();
    copy(shared.values, in.v, key, present);

    Fragment<float> scores[kHeight][4] = {};
#pragma unroll
    for (int k = 0; k < 4 * kWidth; ++k) {
      Fragment<T> queries[kHeight];
#pragma unroll
      for (int m = 0; m < kHeight; ++m) {
        queries[m] = load_fragment<kAsStored>(shared.queries[m][k / 4], warp_row, k % 4 * 16);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Fragment<T> keys = load_fragment<kAsStored>(shared.keys[k / 4], 16 * j, k % 4 * 16);
#pragma unroll
        for (int m = 0; m < kHeight; ++m) mma(scores[m][j], queries[m], keys);
      }
    }
    ptx::wait_copies<0>();
    __syncthreads();
    if (left > kTile) copy(shared.keys, in.k, key + kTile, wanted);

    Fragment<T> weights[kHeight][4];
#pragma unroll
    for (int m = 0; m < kHeight; ++m) {
      if (scale.early != 1.f) scale_rows(scores[m], {scale.early, scale.early});
      if (~present || key < run.shared.low || key > run.shared.high - kTile) {
        const auto seen = [&](int i) { return columns_among(present & tokens_within(keys_of(own_query(m, i)), key)); };
        mask(scores[m], {seen(0), seen(1)});
      }
      if (float2 correction; softmax[m].exponentiate(scores[m], scale.late, correction))
        scale_rows(sums[m], correction);
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[m][j] = round_fragment<T>(scores[m][j]);
    }

#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int k = 0; k < 4 * kWidth; ++k) {
        const Fragment<T> values = load_fragment<kTransposed>(shared.values[k / 4], k % 4 * 16, 16 * j);
#pragma unroll
        for (int m = 0; m < kHeight; ++m) mma(sums[m][k], weights[m][j], values);
      }
    }
  }

#pragma unroll
  for (int n = 0; n < 2 * kHeight; ++n) {
    const int m = n / 2, i = n % 2, query = own_query(m, i), token = place.token + query;
    const bool owned = query < run.tokens;
    Statistics* statistics = owned ? statistics_of(p, place.row, token, place.head) : nullptr;
    T* out = owned ? static_cast<T*>(p.out) + head_offset(in, in.queries, place.row, token, place.head) : nullptr;
    store_output(sums[m], i, finish(softmax[m], i, !keys_of(query).empty(), statistics), out, in.head_size);
  }
  return run.tokens;
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) flash_attention_forward_sm80(const __grid_constant__ PortableParams p) {
  TileOrder::Place place = p.order[blockIdx.x];
  int left = min(PortableStorage<T, kWidth>::kHeight * kTile, p.in.queries.tokens - place.token);
#pragma unroll 1
  while (left > 0) {
    const int done = attend<T, kWidth>(p, place, left);
    place.token += done, left -= done;
  }
}

}  // namespace

void forward_sm80(const ForwardParams& params, const Device& device) {
  dispatch_heads(params.in, [&]<typename T, int kWidth>() {
    using Storage = PortableStorage<T, kWidth>;
    const TileOrder order(params.in, Storage::kHeight * kTile, 1);
    launch(flash_attention_forward_sm80<T, kWidth>, {order.size(), kThreads, sizeof(Storage)}, device,
           PortableParams{params, order});
  });
}

}  // namespace jax_ssm::flash_attention
