// Exact dot products of codes with rounded inputs, by the fastest means that each instruction set has.
//
// A word of codes holds four consecutive inputs' for one output. A `Dot` says how those meet the inputs:
//   Input    int8_t, or int16_t in the order 0, 2, 1, 3
//   decode   makes part `part` of a panel's vector `v` from its words; a part goes with one word of inputs
//   add      adds (code - kBias) * input to the sums of both vectors
//   opening  the form that a sum has when it starts from an offset; `settle` gives its value
#pragma once

#include "bytes.h"

namespace tokenloom {
namespace {

typedef uint64_t Twos __attribute__((vector_size(kLanes * 4)));  // of lanes
typedef int16_t Halves __attribute__((vector_size(kLanes * 4)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(kLanes * 4)));

// The instructions are written out, and add to a sum in its own register. Left to choose, GCC reorders the sums,
// moves them about and spills some.
#if defined(TL_WIDE) && !defined(TL_EMULATED)
#define TL_DOT(instruction, sum, a, b) asm volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define TL_MULTIPLY_ADD(multiply, add, sums, codes, inputs)                                                        \
  Ints product;                                                                                                    \
  asm volatile(#multiply " %2, %4, %3\n" #multiply " %2, %5, %2\n" #add " %3, %0, %0\n" #add " %2, %1, %1"         \
               : "+v"(sums##0), "+v"(sums##1), "+v"(inputs), "=&v"(product) : "v"(codes[0]), "v"(codes[1]))
#endif

// A full register tile has no room for the mask, so AVX2 reads it from memory each time.
template <uint32_t Mask>
TL_INLINE Ints masked(Bits words) {
#if defined(TL_AVX2)
  static constexpr Bits kMask = Bits{} + Mask;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return (Ints)words;
#else
  return (Ints)(words & Mask);
#endif
}

struct PlainSums {
  static TL_INLINE int32_t opening(int32_t offset) { return offset; }
  static TL_INLINE Ints settle(Ints sum) { return sum; }
};

// 16-bit levels times 16-bit inputs. A sum may wrap around on its way.
struct PairDot : PlainSums {
  typedef int16_t Input;
  static constexpr int kWidth = 8, kBias = 0;
  static TL_INLINE Ints decode(Bits words, long, long part) { return part ? (Ints)((UnsignedHalves)words >> 8) : masked<0x00ff00ff>(words); }
  static TL_INLINE void add(Ints (&sums)[2], const Ints (&levels)[2], Ints inputs) {
    Ints sum0 = sums[0], sum1 = sums[1];
#if defined(TL_VNNI)
    TL_DOT(vpdpwssd, sum0, levels[0], inputs);
    TL_DOT(vpdpwssd, sum1, levels[1], inputs);
#elif defined(TL_WIDE)
    TL_MULTIPLY_ADD(vpmaddwd, vpaddd, sum, levels, inputs);
#else
    sum0 = (Ints)((Bits)sum0 + (Bits)products(levels[0], inputs)), sum1 = (Ints)((Bits)sum1 + (Bits)products(levels[1], inputs));
#endif
    sums[0] = sum0, sums[1] = sum1;
  }
#if defined(TL_NEON)
  static TL_INLINE Ints products(Ints levels, Ints inputs) {
    const int16x8_t a = (int16x8_t)levels, b = (int16x8_t)inputs;
    return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
  }
#else
  static TL_INLINE Ints products(Ints levels, Ints inputs) {
    auto low = [](Ints words) { return (Ints)((Bits)words << 16) >> 16; };
    return low(levels) * low(inputs) + (levels >> 16) * (inputs >> 16);
  }
#endif
};

// The same, with levels that are stored that way.
struct WordDot : PairDot {
  static constexpr int kWidth = 16;
  static TL_INLINE Ints decode(Bits words, long, long) { return (Ints)words; }
};

// Bytes times bytes.
template <long Width>
struct ByteDot : PlainSums {
  typedef int8_t Input;
  static constexpr int kWidth = Width;
#if defined(TL_NEON)
  static constexpr int kBias = Width == 8 ? 128 : 0;  // both factors are signed there
#else
  static constexpr int kBias = 0;
#endif
  static TL_INLINE Ints decode(Bits words, long v, long) {
    return Width == 4 ? masked<0x0f0f0f0f>(words >> 4 * v) : (Ints)(words ^ kBias * 0x01010101u);
  }
  static TL_INLINE void add(Ints (&sums)[2], const Ints (&codes)[2], Ints inputs) {
    Ints sum0 = sums[0], sum1 = sums[1];
#if defined(TL_VNNI)
    TL_DOT(vpdpbusd, sum0, codes[0], inputs);
    TL_DOT(vpdpbusd, sum1, codes[1], inputs);
#elif defined(TL_WIDE)
    TL_MULTIPLY_ADD(vpmaddubsw, vpaddw, sum, codes, inputs);
#else
    sum0 = added(sum0, codes[0], inputs), sum1 = added(sum1, codes[1], inputs);
#endif
    sums[0] = sum0, sums[1] = sum1;
  }
#if defined(TL_WIDE) && !defined(TL_VNNI)
  // A sum is kept as two 16-bit halves. One span of 4-bit codes fits there, with half of its offset in each.
  static TL_INLINE int32_t opening(int32_t offset) { return (uint32_t)(uint16_t)(offset / 2) * 0x10001; }
  static TL_INLINE Ints settle(Ints sum) { return (Ints)TL_WIDE(madd_epi16)((Wide)sum, TL_WIDE(set1_epi16)(1)); }
#elif defined(TL_NEON_DOT)
  static TL_INLINE Ints added(Ints sum, Ints codes, Ints inputs) { return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)inputs); }
#elif defined(TL_NEON)
  static TL_INLINE Ints added(Ints sum, Ints codes, Ints inputs) {  // two products fit 16 bits, as no input is -128
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)inputs;
    return (Ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
  }
#else
  static TL_INLINE Ints added(Ints sum, Ints codes, Ints inputs) {
    for (int shift = 0; shift < 32; shift += 8) sum += (codes >> shift & 255) * ((Ints)((Bits)inputs << (24 - shift)) >> 24);
    return sum;
  }
#endif
};

typedef ByteDot<4> Dot4;
#if defined(TL_WIDE) && !defined(TL_VNNI)  // a pair of byte products would saturate
typedef PairDot Dot8;
#else
typedef ByteDot<8> Dot8;
#endif

constexpr long kInputVectors = kInputSpan / kLanes;

// A span of inputs, each in range.
TL_INLINE void store_inputs(int8_t* to, const Ints (&values)[kInputVectors]) {
#if defined(TL_AVX2)
  const Wide bytes = _mm256_packs_epi16(_mm256_packs_epi32((Wide)values[0], (Wide)values[1]), _mm256_packs_epi32((Wide)values[2], (Wide)values[3]));
  _mm256_storeu_si256((Wide*)to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  TL_UNROLL for (long v = 0; v < kInputVectors; v++) store_bytes(to + v * kLanes, values[v]);
#endif
}

TL_INLINE void store_inputs(int16_t* to, const Ints (&values)[kInputVectors]) {
#if defined(TL_AVX2)
  const Wide order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
  TL_UNROLL for (long v = 0; v < kInputVectors; v += 2) {
    const Wide halves = _mm256_shuffle_epi8(_mm256_packs_epi32((Wide)values[v], (Wide)values[v + 1]), order);
    _mm256_storeu_si256((Wide*)(to + v * kLanes), _mm256_permute4x64_epi64(halves, 0xd8));
  }
#else
  TL_UNROLL for (long v = 0; v < kInputVectors; v++) {
    const Shorts halves = __builtin_convertvector((Bits)values[v], Shorts);
    typedef uint64_t Fours __attribute__((vector_size(sizeof halves)));
    const Fours fours = (Fours)halves, swapped = (fours ^ fours >> 16) & 0xffff0000;
    const Fours ordered = fours ^ swapped ^ swapped << 16;
    memcpy(to + v * kLanes, &ordered, sizeof ordered);
  }
#endif
}

// For factors that fit 16 bits.
TL_INLINE Ints small_product(Ints a, Ints b) {
#if defined(TL_WIDE)
  return (Ints)TL_WIDE(madd_epi16)((Wide)(a & 0xffff), (Wide)b);
#else
  return a * b;
#endif
}

}  // namespace
}  // namespace tokenloom
