// The part of a chunk that depends on no state: its Factors and its Inverse.
#include "common/element.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/ptx/prefetch.cuh"
#include "delta/chunk.cuh"
#include "recurrent/decay_mask.cuh"

namespace jax_ssm::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kResidentBlocks = 4;                     // on a multiprocessor, in 16-bit types
constexpr int kBlock = 16, kBlocks = kChunk / kBlock;  // a chunk's matrices are cut into blocks, each a Fragment
constexpr float kLeastHeld = 0x1p-30f;

// Only the blocks on and below the diagonal are used.
using Blocks = Fragment<float>[kBlocks][kBlocks];

// The padding spreads rows and blocks over the banks.
struct DiagonalBlock {
  float rows[kBlock][kBlock + 4];
  float padding[8];
};

struct alignas(128) Vectors {
  float2 level_and_give[kChunk];
  float take[kChunk], beta[kChunk], squares[kChunk];
};

using Diagonal = DiagonalBlock[kBlocks];

template <typename T>
struct WarpMemory {
  Tile<T> keys;  // and later the Diagonal
  Vectors vectors;
  static_assert(sizeof(Diagonal) <= sizeof(keys));
};

// Calls f(pair, row, column) for each of this lane's pairs of a fragment.
template <typename F>
__device__ __forceinline__ void each_pair_of(Fragment<float>& fragment, F f) {
#pragma unroll
  for (int k = 0; k < 4; ++k) f(fragment.pairs[k / 2][k % 2], fragment_row(k % 2), fragment_column(k / 2));
}

// A lane has the tokens of two neighbouring positions, or -1 past the sequence's end.
using LaneTokens = int[2];

// Starts to copy the slice of a group's keys from column `first` on, and to bring the next to L2.
template <typename T>
__device__ __forceinline__ void fetch_keys(Tile<T>& tile, const Problem& problem, const LaneTokens& tokens, int group,
                                           int first) {
  const int n = problem.extents.n, column = first + moved_column();
  const uint32_t stride = problem.extents.groups * n * sizeof(T);
  const char* const keys = static_cast<const char*>(problem.keys) + (group * n + column) * sizeof(T);
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    T* const target = tile.at(lane_id() / 8 * 2 + e, moved_column());
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = __shfl_sync(~0u, tokens[e], 4 * i + lane_id() / 8);
      const T* const source = reinterpret_cast<const T*>(keys + flat(token, stride, 0));
      copy_octet(target + 8 * i * kTile, source, token >= 0 && column < n);
    }
    const char* const next = keys + flat(tokens[e], stride, (kTile - moved_column()) * sizeof(T));
    if (tokens[e] >= 0 && first + kTile < n) ptx::prefetch(next);
  }
  ptx::commit_copies();
}

// g += K K^T, for the slice that is on its way.
template <typename T>
__device__ __forceinline__ void multiply_keys(Blocks& g, const Tile<T>& tile) {
  ptx::wait_copies<0>();
  __syncwarp();
#pragma unroll(sizeof(T) == 2 ? kBlocks : 1)
  for (int k = 0; k < kTile; k += kBlock) {
    Fragment<T> right[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Fragment<T> left = load_fragment<kAsStored>(tile, i * kBlock, k);
      right[i] = load_right_fragment(tile, i * kBlock, k);
#pragma unroll
      for (int j = 0; j <= i; ++j) mma(g[i][j], left, right[j]);
    }
  }
  __syncwarp();
}

// Writes the factors that do not depend on the keys.
__device__ __forceinline__ void write_decays(const InverseParams& params, const Chunk& chunk, const LaneTokens& tokens,
                                             int head, Factors& factors, Vectors& vectors) {
  Element<> betas[2], log_decays[2];
  bool fresh[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int64_t at = flat(tokens[e], params.problem.extents.heads, head);
    betas[e] = Element<>::load(params.beta, at, tokens[e] >= 0);
    log_decays[e] = Element<>::load(params.log_decay, at, tokens[e] >= 0 && params.log_decay);
    fresh[e] = tokens[e] >= 0 && chunk.sequence.fresh(chunk.first + 2 * lane_id() + e);
  }
  double steps[2];  // in float32, small steps would vanish beside a large one
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const float bits = log_decays[e].value(params.log_decay) * kLog2E;
    steps[e] = fresh[e] || bits < kForgetAll ? kForgetAll : bits;
  }
  const double through = warp_prefix_sum(steps[0] + steps[1]), before = __shfl_up_sync(~0u, through, 1);
  const double sums[2] = {(lane_id() ? before : 0.) + steps[0], through};
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int place = 2 * lane_id() + e;
    const float high = sums[e], low = sums[e] - high, beta = betas[e].value(params.beta);
    factors.high[place] = high, factors.low[place] = low, factors.beta[place] = beta;
    factors.held[place] = params.problem.dtype != DType::kFloat16 && fabsf(beta) >= kLeastHeld ? beta : 1.f;
    vectors.level_and_give[place] = {high, ptx::exp2(-low)};
    vectors.take[place] = -ptx::exp2(low);
    vectors.beta[place] = beta;
  }
}

// Writes the other factors, and folds the keys' scales into the mask. The diagonal of g has their squared norms.
__device__ __forceinline__ void write_scales(const InverseParams& params, const Blocks& g, const LaneTokens& tokens,
                                             int group, Factors& factors, Vectors& vectors) {
  const Problem& problem = params.problem;
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const float2 pair = g[i / 2][i / 2].pairs[i % 2][i % 2];
    const int row = fragment_row(0);
    if (row / 2 == lane_id() % 4) vectors.squares[8 * i + row] = row % 2 ? pair.y : pair.x;
  }
  __syncwarp();
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int place = 2 * lane_id() + e;
    const auto given = [&](const float* scales) {
      return scales && tokens[e] >= 0 ? scales[flat(tokens[e], problem.extents.groups, group)] : 1.f;
    };
    const float key_scale = problem.normalize ? normalizer(vectors.squares[place]) : given(params.key_scales);
    factors.key_scale[place] = key_scale;
    if (!problem.normalize) factors.query_scale[place] = problem.scale * given(params.query_scales);
    vectors.level_and_give[place].y *= key_scale;
    vectors.take[place] *= key_scale;
  }
  __syncwarp();
}

// Turns each diagonal block of -A into that of C, by forward substitution in C = -A T with T = I + diag(beta) C. A lane
// takes two columns of one block, eight apart.
__device__ __forceinline__ void substitute(Diagonal& diagonal, const Vectors& vectors) {
  const int column = lane_id() % 8;
  auto& rows = diagonal[lane_id() / 8].rows;
  float beta[kBlock], c[2][kBlock] = {}, t[2][kBlock];
  Vector<float, kBlock>::load(vectors.beta + lane_id() / 8 * kBlock).to(beta);
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    float row[kBlock];
#pragma unroll
    for (int m = 0; m < i; m += 4) Vector<float>::load(rows[i] + m).to(row + m);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int m = 8 * half; m < i; ++m) c[half][i] = fmaf(row[m], t[half][m], c[half][i]);
      t[half][i] = fmaf(beta[i], c[half][i], i == 8 * half + column ? 1.f : 0.f);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kBlock; ++i) rows[i][column] = c[0][i], rows[i][column + 8] = c[1][i];
}

template <Layout kLayout>
__device__ __forceinline__ Fragment<float> load_block(const DiagonalBlock& block) {
  Fragment<float> fragment;
  each_pair_of(fragment, [&](float2& pair, int row, int column) {
    pair = kLayout == kTransposed ? float2{block.rows[column][row], block.rows[column + 1][row]}
                                  : *reinterpret_cast<const float2*>(&block.rows[row][column]);
  });
  return fragment;
}

// block * diag(beta), plus the identity if the block is `diagonal`.
__device__ __forceinline__ Fragment<float> times_beta(Fragment<float> block, const float* beta, bool diagonal) {
  each_pair_of(block, [&](float2& pair, int row, int column) {
    const float2 factor = *reinterpret_cast<const float2*>(beta + column);
    pair = {pair.x * factor.x, pair.y * factor.y};
    if (diagonal) pair = {row == column ? 1.f : pair.x, row == column + 1 ? 1.f : pair.y};
  });
  return block;
}

// Stores the block of C^T at a row and a column of blocks.
template <typename T>
__device__ __forceinline__ void store_block(const Fragment<float>& block, Inverse<T>& inverse, int row, int column) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int i = 2 * row + k % 2, j = 2 * column + k / 2;
    if (i > j) continue;
    reinterpret_cast<Pair<T>*>(inverse.matrices[inverse.index(i, j)])[lane_id()] = pack<T>(block.pairs[k / 2][k % 2]);
  }
}

// Below the diagonal, C[i, j] = (I + C[i, i] diag(beta)) * the sum over j <= m < i of -A[i, m] T[m, j]. Computed
// transposed, each product's result is a left operand of the next.
template <typename T>
__device__ __forceinline__ void finish_inverse(const Blocks& minus_a, const Diagonal& diagonal, const Vectors& vectors,
                                               Inverse<T>& inverse) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    Fragment<float> sums[kBlocks] = {};
#pragma unroll
    for (int m = j; m < kBlocks; ++m) {
      const float* const beta = vectors.beta + m * kBlock;
      Fragment<float> c = {};
      if (m == j) {
        c = load_block<kTransposed>(diagonal[m]);
      } else {
        mma(c, sums[m], times_beta(load_block<kAsStored>(diagonal[m]), beta, true));
      }
      store_block(c, inverse, j, m);
      const Fragment<float> t = times_beta(c, beta, m == j);
#pragma unroll
      for (int i = m + 1; i < kBlocks; ++i) mma(sums[i], t, minus_a[i][m]);
    }
  }
}

// Grid: a warp for each chunk of each head.
// Warps: all alike, and independent. A warp holds the lower blocks of its matrices in registers, in float32.
// Shared memory: a WarpMemory for each warp.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps, sizeof(T) == 2 ? kResidentBlocks : 2)
    delta_inverse(const __grid_constant__ InverseParams params) {
  const Problem& problem = params.problem;
  const uint32_t warp = warp_id(), index = blockIdx.x * kWarps + warp;
  if (index >= problem.chunk_heads()) return;
  const uint32_t head = index % problem.extents.heads, group = head / problem.extents.heads_per_group();
  const Chunk chunk = Chunk::numbered(problem.sequences, index / problem.extents.heads);
  if (chunk.unused()) return;
  auto& [keys, vectors] = reinterpret_cast<WarpMemory<T>*>(shared_memory())[warp];
  Factors& factors = problem.factors[index];

  // The factors, and the keys' products.
  LaneTokens tokens;
  chunk.find_tokens(2 * lane_id(), 1, tokens);
  fetch_keys(keys, problem, tokens, group, 0);
  write_decays(params, chunk, tokens, head, factors, vectors);
  Blocks g = {};
#pragma unroll 1
  for (int next = kTile;; next += kTile) {
    multiply_keys(g, keys);
    if (next >= problem.extents.n) break;
    fetch_keys(keys, problem, tokens, group, next);
  }
  write_scales(params, g, tokens, group, factors, vectors);

  // -A, whose diagonal blocks go to shared memory.
  Diagonal& diagonal = reinterpret_cast<Diagonal&>(keys);
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const DecayMask<float> mask(vectors.level_and_give, vectors.take, i * kBlock);
#pragma unroll
    for (int j = 0; j < i; ++j) g[i][j] = mask.before(g[i][j], j);
    Fragment<float> block = mask.on_diagonal(g[i][i], i);
    each_pair_of(block, [&](float2 pair, int row, int column) {
      *reinterpret_cast<float2*>(&diagonal[i].rows[row][column]) = pair;
    });
  }
  __syncwarp();
  substitute(diagonal, vectors);
  __syncwarp();
  finish_inverse(g, diagonal, vectors, static_cast<Inverse<T>*>(problem.inverses)[index]);
}

}  // namespace

void invert(const InverseParams& params, const Device& device) {
  dispatch(params.problem.dtype, [&]<typename T>(T) {
    const Grid grid = {ceil_div(params.problem.chunk_heads(), kWarps), 32 * kWarps, kWarps * sizeof(WarpMemory<T>)};
    launch(delta_inverse<T>, grid, device, params);
  });
}

}  // namespace jax_ssm::delta
