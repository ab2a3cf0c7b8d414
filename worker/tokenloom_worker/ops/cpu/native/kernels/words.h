// Bfloat16 and float16 weights as 16-bit integers, which x86 multiplies up to twice as fast as floats.
//
// Layout. A panel of linear.h, whose depth is whole spans, becomes one of 16-bit codes in place: [depth / 4, 2, 2, kLanes]
// words, with the levels of inputs 0 and 2 and then those of 1 and 3, as in pairs.h. Scales are [panels, kPanel].
//
// An output's scale is the least power of two that keeps its levels within kLargestWord and each run of them no longer, as a
// vector, than kLongestLevels. Rounded inputs have a length of at most 2^15 + 8, so no run's sum of products leaves 32
// bits. A bfloat16 has 8 significant bits, so a level of 128 or more is exact. A float16 needs 1,024.
#pragma once

#include "pairs.h"

namespace tokenloom {
namespace {

constexpr float kLongestLevels = 65500;

template <class T>
Vec word_scales(const T* panel, long depth, long v) {
  Ints best = {};  // as in rounded.h
  for (long k = 0; k < depth; k++) best = larger((Ints)magnitude(weights_at(panel, k / 2, k % 2, v)), best);
  const Vec peak = (Vec)best, inverse = inverse_of(peak);
  Vec longest = {};
  for (long first = 0; first < depth; first += kInputRun) {
    Vec squares = {};
    for (long k = first; k < lesser(first + kInputRun, depth); k++) {
      const Vec share = weights_at(panel, k / 2, k % 2, v) * inverse;
      squares = madd(share, share, squares);
    }
    longest = larger(squares, longest);
  }
  for (long lane = 0; lane < kLanes; lane++) longest[lane] = sqrtf(longest[lane]);
  const Vec least = peak * larger(longest / kLongestLevels, splat(1 / kLargestWord));
  return (Vec)(((Bits)least + 0x7fffff) & 0x7f800000) + peak * 0.f;
}

template <class T>
void words_of(T* panel, long depth, float* scales) {
  Vec inverses[2];
  for (long v = 0; v < 2; v++) {
    const Vec scale = word_scales(panel, depth, v);
    store(scales + v * kLanes, scale), inverses[v] = inverse_of(scale);
  }
  for (long pair = 0; pair < depth / 2; pair += 2) {
    Pairs words;
    TL_UNROLL for (long v = 0; v < 2; v++) {
      auto level = [&](long i) { return (Bits)(weights_at(panel, pair + i / 2, i % 2, v) * inverses[v] + kToInteger); };
      TL_UNROLL for (long part = 0; part < 2; part++) words.of[part][v] = (Ints)((level(part) & 0xffff) | level(part + 2) << 16);
    }
    memcpy(panel + 2 * pair * kPanel, &words, sizeof words);
  }
}

void make_words(void* panel, DType dtype, long depth, float* scales) {
  if (dtype == DType::bf16) words_of((BF16*)panel, depth, scales);
  else words_of((F16*)panel, depth, scales);
}

void embed_words(const CodedArgs& a, long id, long row) {
  const int16_t* levels = (const int16_t*)codes_at(a, id / kPanel, 0) + 2 * (id % kPanel);
  const float scale = ((const float*)a.coding.scales)[id];
  for (long k = 0; k < a.weight.depth; k++) {
    const float value = levels[(k / 4 * 2 + k % 2) * 2 * kPanel + k % 4 / 2] * scale;
    a.out.data[row * a.out.stride + k] = a.residual.data ? value + a.residual.data[row * a.residual.stride + k] : value;
  }
}

}  // namespace
}  // namespace tokenloom
