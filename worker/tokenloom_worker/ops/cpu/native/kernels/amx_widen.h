// Quantized weights as bfloat16, a step of the matrix unit at a time.
//
// A level of 8 bits is exact there, and a scale for a whole output is left to the sum. Any other weight comes within
// three quarters of its last bit.
#pragma once

#include "amx.h"
#include "coded.h"

namespace tokenloom {
namespace {

// Cutting a float to bfloat16 loses half a bit on average. This gives it back, and never reaches the next value.
constexpr float kUncut = 1 + 0x1.6p-9f;

// Byte `Byte` of each word, wherever a mask lets it go.
template <uint32_t Byte>
TL_INLINE Bits byte_order() { return (((Bits)lane_numbers() & 3) * 4 + Byte) * 0x01010101; }

// The upper halves of two vectors of floats, in pairs.
TL_INLINE Vec pair(Bits first, Bits second) { return (Vec)with_bytes(second, 0x3333333333333333, first, byte_order<2>() + 0x100); }

template <long Width, Levels Kind, bool Grouped>
TL_INLINE void widen_step(const CodedArgs& a, long panel, long step, char* out) {
  const Coding& c = a.coding;
  const char* codes = codes_at(a, panel, step * kStepInputs);
  const long group = Grouped ? (uint32_t)(step * kStepInputs) / (uint32_t)c.group : 0;
  const Codebook book = Width == 4 ? read<Codebook>(c.codebook) : Codebook{};
  constexpr float kOpening = 0x1p15f;  // with a code as its second byte, it is larger by that code
  Vec scale[2] = {splat(1), splat(1)}, zero[2] = {};
  if (Grouped) both_scales(c, panel, group, scale);
  TL_UNROLL for (long v = 0; v < 2; v++) {
    scale[v] *= kUncut;
    if (Kind == Levels::integer) zero[v] = floats(zeros_at(c, panel, group, v));
    zero[v] = Width == 4 ? -zero[v] * scale[v] : zero[v] + kOpening;
  }
  TL_UNROLL_TWICE for (long quad = 0; quad < kStepInputs / 4; quad++, codes += kQuadBytes<Width>, out += 4 * kLine) {
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Bits words = read<Bits>(codes + (Width == 8 ? v * kLine : 0));
      auto weight = [&](auto byte) __attribute__((always_inline)) {
        if constexpr (Width == 4) return (Bits)madd(book[words >> (8 * byte.value + 4 * v)], scale[v], zero[v]);
        const Vec level = Kind == Levels::e4m3 ? e4m3_on_top(words << (24 - 8 * byte.value))
                                               : (Vec)with_bytes((Bits)splat(kOpening), 0x2222222222222222, words, byte_order<byte.value>()) - zero[v];
        return (Bits)(Grouped ? level * scale[v] : level);
      };
      store((float*)(out + v * kLine), pair(weight(Constant<0>{}), weight(Constant<1>{})));
      store((float*)(out + (2 + v) * kLine), pair(weight(Constant<2>{}), weight(Constant<3>{})));
    }
  }
}

// The same for a block format.
TL_INLINE void widen_block_step(const CodedArgs& a, long panel, long step, char* out) {
  float weights[kStepInputs * kPanel];
  widen_blocks(a, panel, step * kStepInputs, (step + 1) * kStepInputs, weights);
  for (const float* first = weights; first != weights + kStepInputs * kPanel; first += 2 * kPanel, out += 2 * kLine)
    TL_UNROLL for (long v = 0; v < 2; v++)
      store((float*)(out + v * kLine), pair((Bits)(load(first + v * kLanes) * kUncut), (Bits)(load(first + kPanel + v * kLanes) * kUncut)));
}

}  // namespace
}  // namespace tokenloom
