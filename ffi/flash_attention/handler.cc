#include "common/call.h"
#include "flash_attention/params.h"

namespace jax_ssm::flash_attention {
namespace {

Inputs inputs_of(const Call& call) {
  const Buffer q = call.operand("q"), k = call.operand("k");
  return {.rows = q.dim(0),
          .head_size = q.dim(3),
          .queries = {.tokens = q.dim(1),
                      .heads = q.dim(2),
                      .ranges = call.operand("key_range").as<Range>(),
                      .summaries = call.result("query_summaries").as<Summary>()},
          .keys = {.tokens = k.dim(1),
                   .heads = k.dim(2),
                   .ranges = call.operand("query_range").as<Range>(),
                   .summaries = call.result("key_summaries").as<Summary>()},
          .dtype = q.dtype,
          .scale = call.real("scale"),
          .q = q.data,
          .k = k.data,
          .v = call.operand("v").data};
}

void serve_forward(const Call& call) {
  const ForwardParams params = {.in = inputs_of(call),
                                .out = call.result("out").data,
                                .statistics = call.result("statistics").as<Statistics>(),
                                .job_counter = call.result("job_counter").as<int>()};
  if (params.in.rows == 0 || params.in.queries.tokens == 0 || params.in.queries.heads == 0) return;
  summarize(params.in, params.job_counter, 1, call.device);
  (call.device.hopper ? forward_sm90 : forward_sm80)(params, call.device);
}

void serve_backward(const Call& call) {
  const BackwardParams params = {.in = inputs_of(call),
                                 .out = call.operand("saved_out").data,
                                 .d_out = call.operand("d_out").data,
                                 .statistics = call.operand("statistics").as<Statistics>(),
                                 .d_q = call.result("d_q").data,
                                 .d_k = call.result("d_k").data,
                                 .d_v = call.result("d_v").data,
                                 .tile_statistics = call.result("tile_statistics").as<TileStatistics>(),
                                 .query_jobs = call.result("query_jobs").as<int>(),
                                 .key_jobs = call.result("key_jobs").as<int>(),
                                 .job_counters = call.result("job_counters").as<int>()};
  summarize(params.in, params.job_counters, kBackwardKernels, call.device);
  (call.device.hopper ? backward_sm90 : backward_sm80)(params, call.device);
}

const Register<serve_forward> kForward("flash_attention_forward");
const Register<serve_backward> kBackward("flash_attention_backward");

}  // namespace
}  // namespace jax_ssm::flash_attention
