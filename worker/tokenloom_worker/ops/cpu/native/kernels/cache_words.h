// How an int16 cache rounds a token's key and value, as `narrow_words` in ops/reference/codes.py does.
//
// The steps keep the sums of word_attention.h within 32 bits. Each is NaN if an element is not finite.
#pragma once

#include "bytes.h"

namespace tokenloom {
namespace {

constexpr float kLongestKey = 32000;  // as a vector; rounding adds at most 12
constexpr float kLargestValue = 4095;
constexpr float kLeastValueStep = 0x1p-60f;  // a softmax's total is divided by it

// `size` is whole vectors, here and below.
TL_INLINE float key_step(const float* x, long size) {
  Vec squares = {};
  for (long i = 0; i < size; i += kLanes) squares = madd(load(x + i), load(x + i), squares);
  const float length = sqrtf(sum_of(squares));
  return length / kLongestKey + length * 0;
}

// A power of two.
TL_INLINE float value_step(const float* x, long size) {
  Peak peak;
  for (long i = 0; i < size; i += kLanes) peak.add(load(x + i));
  const float least = peak.value() / kLargestValue, bounded = least > kLeastValueStep ? least : kLeastValueStep;
  const uint32_t power = (read<uint32_t>(&bounded) + 0x7fffff) & 0x7f800000;
  return read<float>(&power) + least * 0;
}

TL_INLINE void narrow(float x, int16_t* to) {
  x += kToInteger;
  *to = (int16_t)read<int32_t>(&x);
}

}  // namespace
}  // namespace tokenloom
