// Rounds activations to 8 bits so coarsely that x86 without VNNI can sum their products with 8-bit codes in 16 bits.
//
// That takes half the instructions of 16-bit inputs. A sum is kept as two halves: one has inputs 0 and 1 of each four,
// and the other inputs 2 and 3. A span's step is the least for which, after rounding,
//   - the magnitudes of each such pair add up to at most 128, so its product with two unsigned codes cannot saturate;
//   - those of a half add up to at most 255, so its sum with signed levels fits. It may wrap around on the way.
// So every instruction set gets the same exact sums, whatever the weights are. The layout is that of rounded.h.
#pragma once

#include "dots.h"

namespace tokenloom {
namespace {

constexpr float kLargestPair = 127, kLargestHalf = 247;  // as in ops/codes.py; rounding adds up to 1 and 8

template <class T>
struct Halved { T first, second; };

template <class T, class Lanes>
TL_INLINE Halved<T> sum_halves(Lanes lanes) {
  typedef T Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  memcpy(quads, &lanes, sizeof lanes);
  TL_UNROLL for (long i = 1; i < kLanes / 4; i++) quads[0] += quads[i];
  return {quads[0][0] + quads[0][1], quads[0][2] + quads[0][3]};
}

// Infinity and NaN give a step of NaN.
TL_INLINE float bounded_step(const float* span) {
  Vec sums = {}, pairs = {};
  TL_UNROLL for (long v = 0; v < kInputVectors; v++) {
    const Vec sizes = magnitude(load(span + v * kLanes));
    sums += sizes, pairs = larger(sizes + (Vec)((Twos)sizes >> 32), pairs);
  }
  const auto [first, second] = sum_halves<float>(sums);
  const float by_half = (first > second ? first : second) * (1 / kLargestHalf), by_pair = max_of(pairs) * (1 / kLargestPair);
  return (by_half > by_pair ? by_half : by_pair) + (first + second) * 0;
}

// What the codes' middle takes from a span's sums. `totals` are its rounded inputs, added up lane by lane.
TL_INLINE int32_t bounded_opening(Ints totals) {
  const auto [first, second] = sum_halves<int32_t>(totals);
#if defined(TL_WIDE) && !defined(TL_VNNI)
  return (uint16_t)(-128 * first) | (uint32_t)(uint16_t)(-128 * second) << 16;
#else
  return (ByteDot<8>::kBias - 128) * (first + second);
#endif
}

}  // namespace
}  // namespace tokenloom
