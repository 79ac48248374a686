// Picks the kernels of a call, and their order.
#include <algorithm>

#include "attention/params.h"

namespace jax_ssm::attention {
namespace {

constexpr int kMostSharedRows = 1024;  // each block of a team reads every row's length
constexpr int kMostClusterTiles = 32;  // a longer row needs more blocks than a cluster has

enum Kernel { kDecode, kWarpgroups, kGeneral };

Kernel choose(const Params& p, const Device& device) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (p.needs_float32() || p.mask || p.bias || p.head_mask || p.weights || p.beams || p.out_dtype != dtype) {
    return kGeneral;
  }
  const bool same_type = p.cache.dtype == dtype, bytes = size_of(p.cache.dtype) == 1 && p.head_size % 16 == 0;
  if (p.queries() <= 16) return (same_type || bytes) && !p.cache.fresh[kKey] ? kDecode : kGeneral;
  // Hopper's kernel does not share rows. So it needs enough queries, or else short rows.
  const int64_t jobs = int64_t{p.rows} * p.groups * ceil_div(p.queries(), 128);
  const bool fills_card = p.queries() > 64 && (2 * jobs >= device.multiprocessors || p.reach <= 1024);
  return device.hopper && same_type && p.head_size <= 128 && fills_card ? kWarpgroups : kGeneral;
}

// Whether an input is an array of the queries' type, with no Affine to apply.
bool is_plain(const Params& p, InputName name) {
  const Input& x = p.inputs[name];
  return !x.data || (!x.scale && !x.bias && !x.gain && x.stored == x.dtype && x.dtype == p.inputs[kQuery].dtype);
}

// Whether the decoding kernel reads a lone row, with nothing to convert.
bool streams(const Params& p, Kernel kernel) { return kernel == kDecode && p.rows == 1 && size_of(p.cache.dtype) == 2; }

// The most tiles of keys that a row can have.
int64_t count_key_tiles(const Params& p, Tiling tile) {
  const int64_t seen = int64_t{p.reach} + p.tokens - 1;
  return ceil_div(p.cache.ring ? seen : std::min<int64_t>(seen, p.cache.capacity), tile.keys);
}

// A team has a block for each group and tile of queries. Sharing pays while whole rows cannot fill the card evenly.
int count_teams(const Params& p, Kernel kernel, Tiling tile, const Device& device) {
  const int64_t query_tiles = ceil_div(p.queries(), tile.queries), width = query_tiles * p.groups;
  // A second block covers the other's pauses between rows, and its conversions. Otherwise it only adds parts to merge.
  const int64_t blocks = (streams(p, kernel) ? 1 : 2) * device.multiprocessors;
  const int64_t key_tiles = count_key_tiles(p, tile);
  const int64_t units = p.rows * (key_tiles + kRowCost);
  int64_t teams = std::min({blocks / width, p.rows * key_tiles, int64_t{p.partials.teams}});
  if (teams % p.rows <= teams / 8) teams -= teams % p.rows;  // rows of one length then end where teams do
  const bool enough_rows = p.rows > kMostSharedRows || (query_tiles > 1 && p.rows * width > 2 * blocks);
  return teams < 2 || key_tiles < 2 || enough_rows || units > INT32_MAX / 2 ? 0 : teams;
}

}  // namespace

void forward(Params p, const Device& device) {
  if (!p.out) return store(p, false, device);
  const Kernel kernel = choose(p, device);
  constexpr Attender (*kAttenders[])(const Params&) = {decode_kernel, warpgroup_kernel, general_kernel};
  const Attender attender = kAttenders[kernel](p);
  p.partials.teams = kernel == kWarpgroups ? 0 : count_teams(p, kernel, attender.tile, device);
  const int cluster = std::min(p.partials.teams, kMostClusterBlocks);  // each of whose blocks ends at most one query
  p.partials.clustered = device.clusters && streams(p, kernel) && p.queries() <= cluster &&
                         count_key_tiles(p, attender.tile) <= kMostClusterTiles;
  if (p.partials.clustered) p.partials.teams = cluster;
  p.by_groups = p.groups, p.by_heads_per_group = p.heads_per_group, p.by_teams = std::max(p.partials.teams, 1);

  // The decoding kernel applies the usual RoPE and stores the new tokens itself. Hopper's only copies its queries.
  const bool rotates = kernel == kDecode && p.rope.even();
  const bool prepares = kernel != kGeneral && (!is_plain(p, kQuery) || (p.rope.pairs && !rotates));
  const bool beside = p.cache.fresh[kKey] != nullptr;
  p.appends_inline =
      kernel == kDecode && p.appends() && !prepares && is_plain(p, kKey) && is_plain(p, kValue) && !p.own_group;
  if (p.appends() && !p.appends_inline) store(p, beside, device);

  Params attending = p;
  if (prepares) {
    prepare_queries(p, device);
    attending.inputs[kQuery].data = p.out;
    attending.rope = {};
  }
  attender.launch(attending, device);
  if (beside) store(p, false, device);
  if (p.weights) normalize_weights(p, device);
  merge_rows(p, device);
}

}  // namespace jax_ssm::attention
