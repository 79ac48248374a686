// How a router's logits choose and weigh experts. `Rule` in jax_ssm/_ops/route/xla.py is its other side.
#pragma once

#include <stdexcept>

#include "common/call.h"

namespace jax_ssm::route {

constexpr int kMaxExperts = 512;

struct Rule {
  int count;  // of the experts
  int top_k;  // at most 32
  bool sigmoid, normalize;
  float epsilon, scale;
  int groups, top_groups;  // if the two differ, there are at most 32 groups
  const float* bias;       // [count], or null

  static Rule of(const Call& call, int count) {
    const Rule rule = {.count = count,
                       .top_k = static_cast<int>(call.integer("rule_top_k")),
                       .sigmoid = call.flag("rule_sigmoid"),
                       .normalize = call.flag("rule_normalize"),
                       .epsilon = call.real("rule_epsilon"),
                       .scale = call.real("rule_scale"),
                       .groups = static_cast<int>(call.integer("rule_num_groups")),
                       .top_groups = static_cast<int>(call.integer("rule_top_groups")),
                       .bias = call.operand("bias").as<float>()};
    if (count > kMaxExperts || rule.top_k > 32 || rule.top_k > count) {
      throw std::invalid_argument("route: too many experts, or too many for each token");
    }
    return rule;
  }
};

}  // namespace jax_ssm::route
