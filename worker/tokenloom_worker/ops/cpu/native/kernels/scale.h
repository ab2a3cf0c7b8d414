// Multiplies a row by a number, and may cap the products softly.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

// Near 0 it is a series, since 1 - e^-2x would lose the digits there.
TL_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec square = x * x, e = exp_negative(magnitude(x) * -2.f), far = (1.f - e) / (1.f + e);
  Vec p = madd(splat(62.f / 2835), square, splat(-17.f / 315));
  p = madd(p, square, splat(2.f / 15));
  p = madd(p, square, splat(-1.f / 3));
  return magnitude(x) < 0.3f ? madd(p * square, x, x) : x < 0.f ? -far : far;
}

void scale(const ScaleArgs& a, long row) {
  const float* x = a.x.data + row * a.x.stride;
  float* out = a.out.data + row * a.out.stride;
  const float cap = a.cap, factor = cap ? a.factor / cap : a.factor;
  for (long i = 0, width = a.width; i < width; i += kLanes) {
    const Vec value = load_up_to(x + i, width - i) * factor;
    store_up_to(out + i, cap ? hyperbolic_tangent(value) * cap : value, width - i);
  }
}

}  // namespace
}  // namespace tokenloom
