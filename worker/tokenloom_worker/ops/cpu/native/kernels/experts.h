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

void route(const RouteArgs& a, long row) {
  const float* logits = a.logits.data + row * a.logits.stride;
  int32_t* chosen = a.routes.experts + row * a.routes.experts_stride;
  float* weights = a.routes.weights.data + row * a.routes.weights.stride;
  const long top_k = a.routes.top_k;
  for (long expert = 0; expert < a.experts; expert++) {  // an insertion sort, with the chosen logits in `weights`
    long place = lesser(expert, top_k);
    for (; place > 0 && outranks(logits[expert], weights[place - 1]); place--)
      if (place < top_k) chosen[place] = chosen[place - 1], weights[place] = weights[place - 1];
    if (place < top_k) chosen[place] = expert, weights[place] = logits[expert];
  }
  const float peak = weights[0], sum = a.renormalize ? exponential_sum(weights, top_k, peak) : exponential_sum(logits, a.experts, peak);
  for (long i = 0; i < top_k; i += kLanes) {
    const Vec exponents = keep_first(load_up_to(weights + i, top_k - i) - peak, top_k - i, 0);
    store_up_to(weights + i, exp_negative(exponents) / sum * a.scale, top_k - i);
  }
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
