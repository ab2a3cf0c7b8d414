// The exponential and the activation functions, lane by lane, to about one float32 rounding.
#pragma once

#include "simd.h"

namespace tokenloom {
namespace {

// e^x for x <= 0. It is exactly 1 at 0 and exactly 0 below -87, and NaN stays NaN.
TL_INLINE Vec exp_negative(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = madd(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const Vec r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), x));  // x - n ln 2
  Vec p = madd(splat(1.f / 5040), r, splat(1.f / 720));
  p = madd(p, r, splat(1.f / 120));
  p = madd(p, r, splat(1.f / 24));
  p = madd(p, r, splat(1.f / 6));
  p = madd(p, r, splat(0.5f));
  p = madd(p, r, splat(1.f));
  p = madd(p, r, splat(1.f));
  const Vec power = (Vec)(((Bits)shifted << 23) + 0x3f800000);
  return x < -87.f ? Vec{} : p * power;
}

// 2^x for x <= 0. It is exactly 1 at 0 and exactly 0 below -126.5, and NaN stays NaN.
TL_INLINE Vec exp2_negative(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127), bounded = larger(splat(-127), x);
  const Vec shifted = bounded + rounder, r = bounded - (shifted - rounder);
  Vec p = madd(splat(1.535336188e-4f), r, splat(1.339887440e-3f));
  p = madd(p, r, splat(9.618437357e-3f));
  p = madd(p, r, splat(5.550332471e-2f));
  p = madd(p, r, splat(2.402264791e-1f));
  p = madd(p, r, splat(6.931472029e-1f));
  return madd(p, r, splat(1.f)) * (Vec)((Bits)shifted << 23);
}

TL_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

TL_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-magnitude(x));
  return (x < 0.f ? e : splat(1.f)) / (e + 1.f);
}

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
TL_INLINE Vec normal_cdf(Vec x) {
  const Vec z = magnitude(x) * 0.70710678f, t = 1.f / madd(z, splat(0.3275911f), splat(1.f));
  Vec p = madd(splat(1.061405429f), t, splat(-1.453152027f));
  p = madd(p, t, splat(1.421413741f));
  p = madd(p, t, splat(-0.284496736f));
  p = madd(p, t, splat(0.254829592f));
  const Vec tail = p * t * exp_negative(-z * z) * 0.5f;
  return x < 0.f ? tail : 1.f - tail;
}

constexpr float kSwigluLimit = 7.f, kSwigluSlope = 1.702f;  // as in ops/interface.py

TL_INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }

TL_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::silu: return x * sigmoid(x);
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh: return x * sigmoid(madd(x * x, splat(0.044715f), splat(1.f)) * x * 1.59576912f);
    case Activation::relu: return x < 0.f ? Vec{} : x;
    case Activation::clamped_swiglu: return at_most(x, kSwigluLimit) * sigmoid(at_most(x, kSwigluLimit) * kSwigluSlope);
    default: return x;
  }
}

// What an activated gate multiplies.
TL_INLINE Vec gated_operand(Activation activation, Vec up) {
  return activation == Activation::clamped_swiglu ? 1.f - at_most(-at_most(up, kSwigluLimit), kSwigluLimit) : up;
}

}  // namespace
}  // namespace tokenloom
