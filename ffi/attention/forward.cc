// Picks the kernels of a call, and their order.
#include <algorithm>
#include <cstdlib>

#include "attention/params.h"

namespace jax_ssm::attention {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostSharedRows = 1024;  // each block of a team reads every row's length
constexpr int kMostInlineTokens = 16;

// Hopper's kernel has no rare options, and does not share rows. So it needs enough queries, or else short rows.
bool suits_warpgroups(const Params& p, const Device& device) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (!device.hopper || size_of(dtype) != 2 || p.cache.dtype != dtype || p.head_size > 128) return false;
  if (p.mask || p.bias || p.head_mask || p.weights || p.out_dtype != dtype) return false;
  const int64_t jobs = int64_t{p.rows} * p.groups * ceil_div(p.queries(), 128);
  return p.queries() > 64 && (2 * jobs >= device.multiprocessors || p.reach <= 1024);
}

Attender choose(const Params& p) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (dtype == DType::kFloat32) return general_kernel(p);
  const bool same_type = p.cache.dtype == dtype, bytes = size_of(p.cache.dtype) == 1 && p.head_size % 16 == 0;
  // Only the decode kernel streams 8-bit cells, so there it takes several tiles of queries.
  if (same_type ? p.queries() <= 16 : bytes && p.queries() <= 64) return decode_kernel(p);
  return general_kernel(p);
}

// A team has a block for each group and tile of queries. Sharing pays while whole rows cannot fill the card evenly.
int count_teams(const Params& p, Tiling tile, const Device& device) {
  const int64_t query_tiles = ceil_div(p.queries(), tile.queries), width = query_tiles * p.groups;
  const int64_t blocks = (p.knob & 4 ? 1 : kBlocksPerMultiprocessor) * device.multiprocessors;
  const int64_t key_tiles = ceil_div(std::min<int64_t>(p.reach, p.cache.capacity) + p.tokens - 1, tile.keys);
  const int64_t units = p.rows * (key_tiles + 1), teams = std::min({blocks / width, units, int64_t{p.partials.teams}});
  const bool enough_rows = p.rows > kMostSharedRows || (query_tiles > 1 && p.rows * width > 2 * blocks);
  return teams < 2 || key_tiles < 2 || enough_rows || units > INT32_MAX / 2 ? 0 : teams;
}

}  // namespace

void forward(Params p, const Device& device) {
  p.knob = getenv("KNOB") ? atoi(getenv("KNOB")) : 0;
  if (!p.out) {
    store(p, false, device);
    return finish(p, device);
  }
  const bool warpgroups = suits_warpgroups(p, device), beside = p.cache.fresh[kKey] != nullptr;
  const Attender attender = warpgroups ? warpgroup_kernel(p) : choose(p);
  const Input& q = p.inputs[kQuery];
  p.partials.teams = warpgroups ? 0 : count_teams(p, attender.tile, device);
  p.prepares_queries = warpgroups && (p.rope.pairs || q.scale || q.bias || q.gain || q.stored != q.dtype);
  // That is safe where each new token is read by exactly one block, which is sure to run.
  p.appends_inline = !warpgroups && p.appends() && p.tokens <= kMostInlineTokens && p.queries() <= attender.tile.queries &&
                     !beside && !p.beams && !p.head_mask && !p.own_group;

  if (p.prepares_queries) prepare_queries(p, device);
  if (p.appends() && !p.appends_inline) store(p, beside, device);
  attender.launch(p, device);
  if (beside) store(p, false, device);
  if (p.weights) normalize_weights(p, device);
  finish(p, device);
}

}  // namespace jax_ssm::attention
