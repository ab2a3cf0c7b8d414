// RMSNorm and LayerNorm of one row, or of each head in it.
//
// Order. Lane i sums elements i, i + kLanes, ... and the lanes are folded at the end. LayerNorm
// subtracts the mean before it squares.
#pragma once

#include "simd.h"

namespace tokenloom {
namespace {

void norm_part(const NormArgs& a, long row, long first) {
  const float* x = a.x.data + row * a.x.stride + first;
  float* out = a.out.data + row * a.out.stride + first;
  const long width = a.size;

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
    Vec value = (load_up_to(x + i, width - i) - mean) * scale * load_up_to(a.weight + first + i, width - i);
    if (a.bias) value += load_up_to(a.bias + first + i, width - i);
    store_up_to(out + i, value, width - i);
  }
}

void norm(const NormArgs& a, long row) {
  for (long first = 0; first < a.normed; first += a.size) norm_part(a, row, first);
  memcpy(a.out.data + row * a.out.stride + a.normed, a.x.data + row * a.x.stride + a.normed, (a.width - a.normed) * sizeof(float));
}

}  // namespace
}  // namespace tokenloom
