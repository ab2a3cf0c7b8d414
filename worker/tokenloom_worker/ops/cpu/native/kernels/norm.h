// RMSNorm and LayerNorm of one row, or of each head in it.
//
// Order. Vectors go to four sums in turn, and those left over to the first. The sums and then their lanes are folded at
// the end. LayerNorm subtracts the mean before it squares.
#pragma once

#include "simd.h"

namespace tokenloom {
namespace {

constexpr long kChains = 4;  // one would wait for each addition

// The sum of add(elements, count, sum) over a row's vectors.
template <class Add>
TL_INLINE float row_sum(const float* x, long width, Add add) {
  Vec sums[kChains] = {};
  for (; width >= kChains * kLanes; width -= kChains * kLanes, x += kChains * kLanes)
    TL_UNROLL for (long chain = 0; chain < kChains; chain++) sums[chain] = add(load(x + chain * kLanes), kLanes, sums[chain]);
  for (long i = 0; i < width; i += kLanes) sums[0] = add(load_up_to(x + i, width - i), width - i, sums[0]);
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void norm_part(const NormArgs& a, long row, long first) {
  const float *x = a.x.data + row * a.x.stride + first, *weight = a.weight + first, *bias = a.bias ? a.bias + first : nullptr;
  float* out = a.out.data + row * a.out.stride + first;
  const long width = a.size;

  const float mean = a.center ? row_sum(x, width, [](Vec value, long, Vec sum) { return sum + value; }) / width : 0;
  const float squares = row_sum(x, width, [&](Vec value, long count, Vec sum) __attribute__((always_inline)) {
    const Vec centered = keep_first(value - mean, count, 0.f);
    return madd(centered, centered, sum);
  });
  const float scale = 1.f / sqrtf(squares / width + a.eps);
  for_vectors(width, [&](long i, long count) __attribute__((always_inline)) {
    const Vec value = (load_up_to(x + i, count) - mean) * scale * load_up_to(weight + i, count);
    store_up_to(out + i, bias ? value + load_up_to(bias + i, count) : value, count);
  });
}

void norm(const NormArgs& a, long row) {
  for (long first = 0; first < a.normed; first += a.size) norm_part(a, row, first);
  memcpy(a.out.data + row * a.out.stride + a.normed, a.x.data + row * a.x.stride + a.normed, (a.width - a.normed) * sizeof(float));
}

}  // namespace
}  // namespace tokenloom
