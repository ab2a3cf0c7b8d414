// RMSNorm and LayerNorm of one row.
//
// Order. Lane i sums elements i, i + kLanes, ... and the lanes are folded at the end. LayerNorm
// subtracts the mean before it squares.
#pragma once

#include "simd.h"

namespace tokenloom {
namespace {

void norm(const NormArgs& a, long row) {
  const float* x = a.x.data + row * a.x.stride;
  float* out = a.out.data + row * a.out.stride;
  const long width = a.width;

  Vec total = {}, squares = {};
  if (a.center)
    for (long i = 0; i < width; i += kLanes) total += load_up_to(x + i, width - i);
  const float mean = sum_of(total) / width;
  for (long i = 0; i < width; i += kLanes) {
    const Vec centered = keep_first(load_up_to(x + i, width - i) - mean, width - i, 0.f);
    squares = madd(centered, centered, squares);
  }
  const float scale = 1.f / sqrtf(sum_of(squares) / width + a.eps);
  for (long i = 0; i < width; i += kLanes) {
    Vec value = (load_up_to(x + i, width - i) - mean) * scale * load_up_to(a.weight + i, width - i);
    if (a.bias) value += load_up_to(a.bias + i, width - i);
    store_up_to(out + i, value, width - i);
  }
}

}  // namespace
}  // namespace tokenloom
