// The two ends of a mixture of experts: choosing a token's experts, and summing their results. See ../experts.cpp.
//
// Order. A row's result is one chain of multiply-adds over its experts, from zero, the highest logit first.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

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

void combine(const CombineArgs& a, long row) {
  const long top_k = a.routes.top_k, width = a.width;
  float* out = a.out.data + row * a.out.stride;
  memset(out, 0, width * sizeof(float));
  for (long choice = 0; choice < top_k; choice++) {
    const long place = a.places[row * top_k + choice];
    if (place < 0) continue;
    const float* result = a.results.data + place * a.results.stride;
    const Vec weight = splat(a.routes.weights.data[row * a.routes.weights.stride + choice]);
    for (long i = 0; i < width; i += kLanes)
      store_up_to(out + i, madd(load_up_to(result + i, width - i), weight, load_up_to(out + i, width - i)), width - i);
  }
}

}  // namespace
}  // namespace tokenloom
