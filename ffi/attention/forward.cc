// Picks the kernels of a call, and their order.
#include <algorithm>

#include "attention/params.h"
#include "common/chain_flags.h"

namespace jax_ssm::attention {
namespace {

constexpr int kMostSplitRows = 1024;   // each block of a split reads every row's length
constexpr int kMostClusterTiles = 32;  // a longer row needs more blocks than a cluster has

enum Kernel { kDecode, kPrefill, kGeneral };

Kernel choose(const Params& p, const Device& device) {
  const DType dtype = p.inputs[kQuery].dtype;
  if (p.needs_float32() || p.mask || p.bias || p.head_mask || p.weights || p.beams || p.out_dtype != dtype) {
    return kGeneral;
  }
  const bool same_type = p.cache.dtype == dtype, bytes = size_of(p.cache.dtype) == 1 && p.head_size % 16 == 0;
  const bool can_prefill = device.hopper && same_type;
  if (p.packing.tile_ends) return can_prefill ? kPrefill : kGeneral;
  if (p.queries() <= 16) return (same_type || bytes) && !p.cache.fresh[kKey] ? kDecode : kGeneral;
  // Hopper's prefill cannot split a row's keys. So it needs enough queries to fill the card, or else short rows.
  const int64_t jobs = int64_t{p.rows} * p.groups * ceil_div(p.queries(), 128);
  const bool fills_card = p.queries() > 64 && (2 * jobs >= device.multiprocessors || p.window <= 1024);
  return can_prefill && fills_card && !p.packing.offsets ? kPrefill : kGeneral;
}

// Whether an input is an array of the queries' type, with no Affine to apply.
bool is_plain(const Params& p, InputName name) {
  const Input& x = p.inputs[name];
  return !x.data || (!x.scale && !x.bias && !x.gain && x.stored == x.dtype && x.dtype == p.inputs[kQuery].dtype);
}

// Whether the kernel can append the new tokens itself. Hopper's prefill then reads them from k and v, so they must be
// stored unchanged, and in cells that no query of the call reads.
bool can_append(const Params& p, Kernel kernel) {
  if (!p.appends() || !is_plain(p, kKey) || !is_plain(p, kValue) || p.own_group) return false;
  return kernel == kDecode || (kernel == kPrefill && !p.rope.pairs && !p.cache.ring && !p.cache.table);
}

// Whether the decoding kernel reads a single row from a 16-bit cache, so that it has nothing to do but load.
bool is_one_16_bit_row(const Params& p, Kernel kernel) {
  return kernel == kDecode && p.rows == 1 && !p.packing.offsets && size_of(p.cache.dtype) == 2;
}

// The most tiles of keys that a row can have.
int64_t count_key_tiles(const Params& p, Tiling tile) {
  const int64_t seen = int64_t{p.window} + p.tokens - 1;
  return ceil_div(p.cache.ring ? seen : std::min<int64_t>(seen, p.cache.capacity), tile.keys);
}

// How many splits divide the keys, or 0 if whole rows already fill the card evenly.
int count_splits(const Params& p, Kernel kernel, Tiling tile, const Device& device) {
  const int64_t query_tiles = ceil_div(p.queries(), tile.queries), width = query_tiles * p.groups;
  // A second block on a multiprocessor works while the first changes rows or converts 8-bit cells. With neither to
  // hide, it would only add partial results to merge.
  const int64_t blocks = (is_one_16_bit_row(p, kernel) ? 1 : 2) * device.multiprocessors;
  const int64_t key_tiles = count_key_tiles(p, tile);
  const int64_t units = p.rows * (key_tiles + kRowCost);
  int64_t splits = std::min({blocks / width, p.rows * key_tiles, int64_t{p.partials.splits}});
  if (splits % p.rows <= splits / 8) splits -= splits % p.rows;  // rows of one length then end where splits do
  const bool enough_rows = p.rows > kMostSplitRows || (query_tiles > 1 && p.rows * width > 2 * blocks);
  return splits < 2 || key_tiles < 2 || enough_rows || units > INT32_MAX / 2 ? 0 : splits;
}

// Appends and attends, for all the rows or for those of one pass of a packed call.
void attend(Params p, const Device& device) {
  const Kernel kernel = choose(p, device);
  constexpr AttentionKernel (*kKernels[])(const Params&) = {decode_kernel, prefill_kernel, general_kernel};
  const AttentionKernel chosen = kKernels[kernel](p);
  p.partials.splits = kernel == kPrefill || p.packing.tile_ends ? 0 : count_splits(p, kernel, chosen.tile, device);
  const int cluster = std::min(p.partials.splits, kMostClusterBlocks);  // each of its blocks merges one query
  p.partials.clustered = device.clusters && is_one_16_bit_row(p, kernel) && p.queries() <= cluster &&
                         count_key_tiles(p, chosen.tile) <= kMostClusterTiles;
  if (p.partials.clustered) p.partials.splits = cluster;
  p.by_groups = p.groups, p.by_heads_per_group = p.heads_per_group, p.by_splits = std::max(p.partials.splits, 1);

  // The general kernel applies any Affine and RoPE to its queries. The others apply only a RoPE that fills vectors.
  // store.cu does what they leave.
  const bool prepares = kernel != kGeneral && (!is_plain(p, kQuery) || !p.rope.fills_vectors());
  const bool appends_last = p.cache.fresh[kKey] != nullptr;  // a ring's old tokens are read first
  p.appends_inline = !prepares && can_append(p, kernel);
  if (p.appends() && !p.appends_inline) {
    store(p, appends_last, device);
  } else if (kernel == kPrefill) {
    clear(ChainFlags{p.job_counter, 1}, device);
  }
  const bool is_last_pass = p.packing.offsets && p.tokens == p.packing.tokens;
  if (is_last_pass) prepare_packed(p, chosen.tile.queries, device);

  Params attending = p;
  if (prepares) {
    prepare_queries(p, device);
    attending.inputs[kQuery].data = static_cast<char*>(p.out);
    attending.rope = {};
  }
  if (kernel == kPrefill && p.appends_inline) {
    for (const InputName name : {kKey, kValue}) attending.cache.fresh[name] = p.inputs[name].data;
  }
  chosen.launch(attending, device);
  if (appends_last) store(p, false, device);
  if (p.weights) normalize_weights(p, device);
  merge_splits(p, device);
}

}  // namespace

void forward(Params p, const Device& device) {
  if (!p.out) return store(p, false, device);
  if (!p.packing.offsets) return attend(p, device);

  // Only the device knows which requests are short, so both passes always start, and each skips the other's rows.
  Params first = p;
  first.tokens = p.packing.short_tokens;
  first.packing.tile_ends = nullptr;
  first.cache.fresh[kKey] = first.cache.fresh[kValue] = nullptr;  // in a ring, a short request has one token
  attend(first, device);
  p.packing.fewest_tokens = first.tokens + 1;
  if (p.tokens > first.tokens) attend(p, device);
}

}  // namespace jax_ssm::attention
