// The part of a chunk that depends on no state: its Factors and its Inverse.
#include "common/element.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "delta/chunk.cuh"
#include "recurrent/decay_mask.cuh"

namespace jax_ssm::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kBlock = 16, kBlocks = kChunk / kBlock;  // a chunk's matrices are cut into blocks, each a Fragment
constexpr float kLeastHeld = 0x1p-30f;

// Only the blocks on and below the diagonal are used.
using Blocks = Fragment<float>[kBlocks][kBlocks];

// The padding spreads rows and blocks over the banks.
struct DiagonalBlock {
  float rows[kBlock][kBlock + 4];
  float padding[8];
};

struct alignas(16) WarpMemory {
  DiagonalBlock diagonal[kBlocks];
  float2 level_and_give[kChunk];
  float take[kChunk], beta[kChunk], squares[kChunk];
};

// Calls f(pair, row, column) for each of this lane's pairs of a fragment.
template <typename F>
__device__ __forceinline__ void each_pair_of(Fragment<float>& fragment, F f) {
#pragma unroll
  for (int k = 0; k < 4; ++k) f(fragment.pairs[k / 2][k % 2], fragment_row(k % 2), fragment_column(k / 2));
}

// g = K K^T. The order of the columns of K does not matter to it, so a lane's vectors serve as fragments as they are.
template <typename T>
__device__ __forceinline__ void multiply_keys(Blocks& g, const Problem& problem, const Chunk& chunk, int group) {
  constexpr int kSize = Vector<T>::kSize, kAtOnce = 2;
  const int n = problem.extents.n;
  int tokens[2 * kBlocks];
  chunk.find_tokens(fragment_row(0), 8, tokens);
  const T* const keys = static_cast<const T*>(problem.keys) + group * n;
#pragma unroll 1
  for (int first = 0; first < n; first += 4 * kSize * kAtOnce) {
    Vector<T> vectors[kAtOnce][2 * kBlocks] = {};
#pragma unroll
    for (int r = 0; r < 2 * kBlocks; ++r) {
#pragma unroll
      for (int v = 0; v < kAtOnce; ++v) {
        const int column = first + (4 * v + lane_id() % 4) * kSize;
        if (tokens[r] < 0 || column >= n) continue;
        vectors[v][r] = Vector<T>::load(keys + flat(tokens[r], problem.extents.groups * n, column));
      }
    }
#pragma unroll
    for (int step = 0; step < kAtOnce * kSize / 4; ++step) {
      const auto fragment = [&](int block) -> Fragment<T> {
        const int v = step / (kSize / 4), pair = 2 * (step % (kSize / 4));
        const Vector<T>&upper = vectors[v][2 * block], &lower = vectors[v][2 * block + 1];
        return {{{upper.pairs[pair], lower.pairs[pair]}, {upper.pairs[pair + 1], lower.pairs[pair + 1]}}};
      };
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
        for (int j = 0; j <= i; ++j) mma(g[i][j], fragment(i), fragment(j));
      }
    }
  }
}

// The inputs at a lane's two neighbouring positions.
class LanePositions {
 public:
  __device__ __forceinline__ LanePositions(const InverseParams& params, const Chunk& chunk, int head) {
    const Extents& extents = params.problem.extents;
    int tokens[2];
    chunk.find_tokens(2 * lane_id(), 1, tokens);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const bool real = tokens[e] >= 0;
      const int64_t at = flat(tokens[e], extents.heads, head);
      betas[e] = Element<>::load(params.beta, at, real);
      log_decays[e] = Element<>::load(params.log_decay, at, real && params.log_decay);
      fresh[e] = real && chunk.sequence.fresh(chunk.first + 2 * lane_id() + e);
      groups[e] = real ? flat(tokens[e], extents.groups, head / extents.heads_per_group()) : -1;
    }
  }

  // Writes the Factors, and what the mask and the substitution need. `memory.squares` holds the keys' squared norms.
  __device__ __forceinline__ void write(const InverseParams& params, Factors& factors, WarpMemory& memory) const {
    const Problem& problem = params.problem;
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
      const auto given = [&](const float* scales) { return scales && groups[e] >= 0 ? scales[groups[e]] : 1.f; };
      const float high = sums[e], low = sums[e] - high, beta = betas[e].value(params.beta);
      const float key_scale = problem.normalize ? normalizer(memory.squares[place]) : given(params.key_scales);
      factors.high[place] = high, factors.low[place] = low, factors.beta[place] = beta;
      factors.held[place] = problem.dtype != DType::kFloat16 && fabsf(beta) >= kLeastHeld ? beta : 1.f;
      factors.key_scale[place] = key_scale;
      if (!problem.normalize) factors.query_scale[place] = problem.scale * given(params.query_scales);
      memory.level_and_give[place] = {high, key_scale * ptx::exp2(-low)};
      memory.take[place] = -key_scale * ptx::exp2(low);
      memory.beta[place] = beta;
    }
  }

 private:
  Element<> betas[2], log_decays[2];
  bool fresh[2];
  int64_t groups[2];  // places in a [token, g] array, or -1
};

// Turns each diagonal block of -A into that of C, by forward substitution in C = -A T with T = I + diag(beta) C. A lane
// takes two columns of one block, eight apart.
__device__ __forceinline__ void substitute(WarpMemory& memory) {
  const int column = lane_id() % 8;
  auto& rows = memory.diagonal[lane_id() / 8].rows;
  float beta[kBlock], c[2][kBlock] = {}, t[2][kBlock];
  Vector<float, kBlock>::load(memory.beta + lane_id() / 8 * kBlock).to(beta);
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
__device__ __forceinline__ void finish_inverse(const Blocks& minus_a, const WarpMemory& memory, Inverse<T>& inverse) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    Fragment<float> sums[kBlocks] = {};
#pragma unroll
    for (int m = j; m < kBlocks; ++m) {
      const float* const beta = memory.beta + m * kBlock;
      Fragment<float> c = {};
      if (m == j) {
        c = load_block<kTransposed>(memory.diagonal[m]);
      } else {
        mma(c, sums[m], times_beta(load_block<kAsStored>(memory.diagonal[m]), beta, true));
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
__global__ void __launch_bounds__(32 * kWarps, sizeof(T) == 2 ? 3 : 2)
    delta_inverse(const __grid_constant__ InverseParams params) {
  const Problem& problem = params.problem;
  const uint32_t warp = __shfl_sync(~0u, threadIdx.x / 32, 0), index = blockIdx.x * kWarps + warp;
  if (index >= problem.chunk_heads()) return;
  const int head = index % problem.extents.heads;
  const Chunk chunk = Chunk::numbered(problem.sequences, index / problem.extents.heads);
  if (chunk.unused()) return;
  WarpMemory& memory = reinterpret_cast<WarpMemory*>(shared_memory())[warp];

  // The keys' products, whose diagonal is their squared norms.
  const LanePositions positions(params, chunk, head);
  Blocks g = {};
  multiply_keys<T>(g, problem, chunk, head / problem.extents.heads_per_group());
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const float2 pair = g[i / 2][i / 2].pairs[i % 2][i % 2];
    const int row = fragment_row(0);
    if (row / 2 == lane_id() % 4) memory.squares[8 * i + row] = row % 2 ? pair.y : pair.x;
  }
  __syncwarp();
  positions.write(params, problem.factors[index], memory);
  __syncwarp();

  // -A, whose diagonal blocks go to shared memory.
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const DecayMask<float> mask(memory.level_and_give, memory.take, i * kBlock);
#pragma unroll
    for (int j = 0; j < i; ++j) g[i][j] = mask.before(g[i][j], j);
    Fragment<float> diagonal = mask.on_diagonal(g[i][i], i);
    each_pair_of(diagonal, [&](float2 pair, int row, int column) {
      *reinterpret_cast<float2*>(&memory.diagonal[i].rows[row][column]) = pair;
    });
  }
  __syncwarp();
  substitute(memory);
  __syncwarp();
  finish_inverse(g, memory, static_cast<Inverse<T>*>(problem.inverses)[index]);
}

}  // namespace

void invert(const InverseParams& params, const Device& device) {
  const Grid grid = {ceil_div(params.problem.chunk_heads(), kWarps), 32 * kWarps, kWarps * sizeof(WarpMemory)};
  dispatch(params.problem.dtype, [&]<typename T>(T) { launch(delta_inverse<T>, grid, device, params); });
}

}  // namespace jax_ssm::delta
