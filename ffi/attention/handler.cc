#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

#include "attention/params.h"
#include "common/call.h"

namespace jax_ssm::attention {
namespace {

Broadcast broadcast(const Buffer& buffer) {
  Broadcast array{buffer.data, buffer.dtype};
  int64_t stride = 1;
  for (int axis = -1; axis >= -buffer.rank(); stride *= buffer.dim(axis--)) {
    array.strides[4 + axis] = buffer.dim(axis) == 1 ? 0 : stride;
  }
  return array;
}

int product(int a, int b) {
  if (int64_t{a} * b > INT_MAX) throw std::length_error("attention takes under 2^31 cells, tokens or queries a device");
  return a * b;
}

Input input(const Call& call, const std::string& name) {
  const Buffer x = call.operand(name);
  if (!x) return {};
  product(product(x.dim(0), x.dim(1)), x.dim(2));
  return {.data = static_cast<char*>(x.vectors()),
          .stored = x.dtype,
          .dtype = static_cast<DType>(call.integer(name + "_dtype")),
          .heads = x.dim(2),
          .scale = broadcast(call.operand(name + "_scale")),
          .bias = broadcast(call.operand(name + "_bias")),
          .gain = broadcast(call.operand(name + "_gain"))};
}

Cache cache(const Call& call) {
  const Buffer keys = call.operand("keys"), table = call.operand("table");
  const auto cells = [&](const char* name) {
    return static_cast<char*>((call.operand("k") ? call.result(name) : call.operand(name)).vectors());
  };
  product(keys.dim(0), keys.dim(1));
  const int capacity = product(keys.dim(1), table ? table.dim(1) : 1);
  return {.cells = {cells("keys"), cells("values")},
          .dtype = keys.dtype,
          .groups = keys.dim(2),
          .capacity = capacity,
          .pages = keys.dim(0),
          .page_size = keys.dim(1),
          .by_capacity = capacity,
          .by_page_size = keys.dim(1),
          .ring = call.flag("ring"),
          .table = table.as<int>(),
          .scales = {broadcast(call.operand("key_scale")), broadcast(call.operand("value_scale"))},
          .fresh = {static_cast<char*>(call.result("fresh_keys").vectors()),
                    static_cast<char*>(call.result("fresh_values").vectors())}};
}

Rope rope(const Call& call) {
  const Buffer frequencies = call.operand("frequencies"), cos = call.operand("cos");
  return {.pairs = frequencies ? frequencies.dim(0) : (cos ? cos.dim(1) : 0),
          .interleaved = call.flag("interleaved"),
          .scale = call.real("rope_scale"),
          .frequencies = frequencies.as<float>(),
          .cos = cos.floats(),
          .sin = call.operand("sin").floats(),
          .table_size = cos ? cos.dim(0) : 0,
          .positions = call.operand("positions").as<int>()};
}

void serve(const Call& call) {
  const Buffer q = call.operand("q"), first = q ? q : call.operand("k"), own_group = call.operand("own_group");
  const Buffer out = call.result("out"), split_rows = call.result("split_rows");
  const Cache cells = cache(call);
  const int groups = own_group ? 1 : cells.groups, window = call.integer("window");
  const Buffer past = call.operand("past");
  forward({.rows = past.dim(0),
           .tokens = first.dim(1),
           .head_size = first.dim(3),
           .groups = groups,
           .heads_per_group = out ? q.dim(2) / groups : 0,
           .own_group = own_group.as<int>(),
           .inputs = {input(call, "k"), input(call, "v"), input(call, "q")},
           .cache = cells,
           .rope = rope(call),
           .past = past.as<int>(),
           .lengths = call.operand("lengths").as<int>(),
           .most_past = INT_MAX - first.dim(1),
           .packing = {.offsets = call.operand("offsets").as<int>(),
                       .tokens = first.dim(1),
                       .short_tokens = static_cast<int>(call.integer("short_tokens")),
                       .fewest_tokens = 1,
                       .tile_ends = call.result("tile_ends").as<int>()},
           .scale = call.real("scale"),
           .softcap = call.real("softcap"),
           .window = window ? std::min(window, cells.capacity) : cells.capacity,
           .mask = broadcast(call.operand("mask")),
           .bias = broadcast(call.operand("bias")),
           .head_mask = broadcast(call.operand("head_mask")),
           .slopes = call.operand("slopes").floats(),
           .sinks = call.operand("sinks").floats(),
           .beams = call.operand("beams").as<int>(),
           .beam_width = static_cast<int>(call.integer("beam_width")),
           .out = static_cast<char*>(out.vectors()),
           .out_dtype = out.dtype,
           .out_scale = broadcast(call.operand("out_scale")),
           .weights = call.result("weights").as<float>(),
           .partials = {.splits = split_rows ? split_rows.dim(0) : 0,
                        .sums = call.result("partial_sums").as<float>(),
                        .totals = call.result("partial_totals").as<float2>(),
                        .rows = split_rows.as<int2>()},
           .job_counter = call.result("job_counter").as<int>()},
          call.device);
}

const Register<serve> kForward("attention_forward");

}  // namespace
}  // namespace jax_ssm::attention
