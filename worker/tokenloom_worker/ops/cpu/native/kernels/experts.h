// The two ends of a mixture of experts: choosing a token's experts, and summing their results. See ../experts.cpp.
//
// Order. A row's result is one chain of multiply-adds over its experts, from zero, the highest logit first.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

constexpr long kCombined = 16;  // columns at a time

TL_INLINE bool outranks(float logit, float other) { return logit > other || (logit != logit && other == other); }

// What the softmax of some logits divides by.
TL_INLINE float exponential_sum(const float* logits, long count, float peak) {
  Vec sum = {};
  for (long i = 0; i < count; i += kLanes) sum += exp_negative(keep_first(load_up_to(logits + i, count - i) - peak, count - i, -INFINITY));
  return sum_of(sum);
}

// A step of an insertion sort. `listed` of the `most` places are taken, the highest score first.
TL_INLINE void offer(long index, float score, long listed, long most, int32_t* indices, float* scores) {
  long place = lesser(listed, most);
  for (; place > 0 && outranks(score, scores[place - 1]); place--)
    if (place < most) indices[place] = indices[place - 1], scores[place] = scores[place - 1];
  if (place < most) indices[place] = index, scores[place] = score;
}

void route(const RouteArgs& a, long row) {
  const float* logits = a.logits.data + row * a.logits.stride;
  int32_t* chosen = a.routes.experts + row * a.routes.experts_stride;
  float* weights = a.routes.weights.data + row * a.routes.weights.stride;
  const long top_k = a.routes.top_k;
  for (long expert = 0; expert < a.experts; expert++) offer(expert, logits[expert], expert, top_k, chosen, weights);
  const float peak = weights[0], sum = a.renormalize ? exponential_sum(weights, top_k, peak) : exponential_sum(logits, a.experts, peak);
  for (long i = 0; i < top_k; i += kLanes) {
    const Vec exponents = keep_first(load_up_to(weights + i, top_k - i) - peak, top_k - i, 0);
    store_up_to(weights + i, exp_negative(exponents) / sum * a.scale, top_k - i);
  }
}

void route_in_groups(const GroupedRouteArgs& a, long row) {
  const float* logits = a.logits.data + row * a.logits.stride;
  int32_t* chosen = a.routes.experts + row * a.routes.experts_stride;
  float* weights = a.routes.weights.data + row * a.routes.weights.stride;
  const long top_k = a.routes.top_k, size = a.experts / a.groups;
  float scores[kMaxExperts], group_scores[kMaxExperts / 2];
  int32_t groups[kMaxExperts / 2];
  for (long i = 0; i < a.experts; i += kLanes) store(scores + i, sigmoid(load_up_to(logits + i, a.experts - i)));
  auto biased = [&](long expert) { return scores[expert] + a.bias[expert]; };

  for (long group = 0; group < a.groups; group++) {
    int32_t unused[2];
    float best[2] = {};
    for (long i = 0; a.chosen_groups < a.groups && i < size; i++) offer(i, biased(group * size + i), i, 2, unused, best);
    offer(group, best[0] + best[1], group, a.chosen_groups, groups, group_scores);
  }
  bool open[kMaxExperts / 2] = {};
  for (long i = 0; i < a.chosen_groups; i++) open[groups[i]] = true;
  for (long group = 0, listed = 0; group < a.groups; group++)
    for (long expert = group * size; open[group] && expert < (group + 1) * size; expert++) offer(expert, biased(expert), listed++, top_k, chosen, weights);

  float sum = 0;
  for (long k = 0; k < top_k; k++) sum += scores[chosen[k]];
  for (long k = 0; k < top_k; k++) weights[k] = scores[chosen[k]] / (a.renormalize ? sum + 1e-20f : 1.f) * a.scale;
}

// All of a row's results are read side by side, since they come from far caches.
void combine(const CombineArgs& a, long row) {
  const long top_k = a.routes.top_k, width = a.width;
  const int32_t* places = a.places + row * top_k;
  const float* weights = a.routes.weights.data + row * a.routes.weights.stride;
  const Rows results = a.results;
  float* out = a.out.data + row * a.out.stride;
  for (long first = 0; first < width; first += kCombined) {
    Vec sums[kCombined / kLanes] = {};
    for (long choice = 0; choice < top_k; choice++) {
      if (places[choice] < 0) continue;
      const float* result = results.data + places[choice] * results.stride + first;
      __builtin_prefetch(result + 8 * kCombined);
      TL_UNROLL for (long v = 0; v < kCombined / kLanes; v++) sums[v] = madd(load(result + v * kLanes), splat(weights[choice]), sums[v]);
    }
    TL_UNROLL for (long v = 0; v < kCombined / kLanes; v++) store_up_to(out + first + v * kLanes, sums[v], width - first - v * kLanes);
  }
}

}  // namespace
}  // namespace tokenloom
