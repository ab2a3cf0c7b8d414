// One vector type and its few primitives, for the instruction set being compiled.
//
// Everything under kernels/ has internal linkage and uses no standard-library templates: the
// linker keeps one copy of a shared inline function, and that could be the AVX-512 one.
#pragma once

#include <math.h>
#include <string.h>

#include "../kernel_table.h"

#if defined(TL_NEON) && defined(TL_EMULATED)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/arm/neon.h>
#elif defined(TL_NEON)
#include <arm_neon.h>
#elif defined(TL_EMULATED)
#include "emulation.h"
#elif defined(TL_AVX2) || defined(TL_AVX512)
#include <immintrin.h>
#endif

#define TL_INLINE inline __attribute__((always_inline))
#if defined(TL_EMULATED)  // unrolled, it takes minutes to compile
#define TL_UNROLL
#define TL_UNROLL_TWICE
#else
#define TL_UNROLL _Pragma("GCC unroll 16")
#define TL_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

namespace tokenloom {
namespace {

// kTileRows rows of two vectors fill the registers, leaving room for the operands.
#if defined(TL_AVX512)
constexpr long kLanes = 16, kTileRows = 12;
#elif defined(TL_AVX2)
constexpr long kLanes = 8, kTileRows = 6;
#elif defined(TL_NEON)
constexpr long kLanes = 4, kTileRows = 8;
#else
constexpr long kLanes = 4, kTileRows = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };

TL_INLINE long lesser(long a, long b) { return a < b ? a : b; }
TL_INLINE long greater(long a, long b) { return a > b ? a : b; }
TL_INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
TL_INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }

template <class T>
TL_INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

TL_INLINE Vec load(const float* from) { return read<Vec>(from); }
TL_INLINE void store(float* to, Vec value) { memcpy(to, &value, sizeof value); }

#if defined(TL_AVX512)
TL_INLINE Vec splat(float x) { return (Vec)_mm512_set1_ps(x); }
TL_INLINE Vec madd(Vec a, Vec b, Vec c) { return (Vec)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
TL_INLINE Vec load(const F16* from) { return (Vec)_mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
TL_INLINE Vec load(const BF16* from) {
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from)) << 16);
}
#elif defined(TL_AVX2)
TL_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
TL_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TL_INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
TL_INLINE Vec load(const BF16* from) { return (Vec)((Bits)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16); }
#elif defined(TL_NEON)
TL_INLINE Vec splat(float x) { return (Vec)vdupq_n_f32(x); }
TL_INLINE Vec load(const BF16* from) { return (Vec)((Bits)vmovl_u16(read<uint16x4_t>(from)) << 16); }
#if defined(TL_EMULATED)  // older SIMDe neither fuses nor has float16
TL_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm_fmadd_ps(a, b, c); }
TL_INLINE Vec load(const F16* from) { return _mm_cvtph_ps(_mm_loadl_epi64((const __m128i*)from)); }
#else
TL_INLINE Vec madd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
TL_INLINE Vec load(const F16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
#endif
#else
TL_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
TL_INLINE Vec madd(Vec a, Vec b, Vec c) { return a * b + c; }
TL_INLINE Vec load(const BF16* from) { return (Vec)(__builtin_convertvector(read<Shorts>(from), Bits) << 16); }
TL_INLINE Vec load(const F16* from) {
  const Bits half = __builtin_convertvector(read<Shorts>(from), Bits);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112 << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return (Vec)(value | (half & 0x8000) << 16);
}
#endif

// sum += a * b, in sum's own register. Left to choose, GCC moves a full register tile's sums about and spills some.
TL_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(TL_AVX2) || (defined(TL_AVX512) && !defined(TL_EMULATED))
  Vec value = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  sum = value;
#else
  sum = madd(a, b, sum);
#endif
}

// Loads `count` values (any positive number) and fills the lanes past them with zero.
template <class T>
TL_INLINE Vec load_up_to(const T* from, long count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

TL_INLINE void store_up_to(float* to, Vec value, long count) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  if (count > 0) memcpy(to, lanes, count * sizeof(float));
}

// Calls visit(first, count) for each vector of `width` elements. Only a ragged last one has a count that is no constant.
template <class Visit>
TL_INLINE void for_vectors(long width, Visit visit) {
  long first = 0;
  for (; first + kLanes <= width; first += kLanes) visit(first, kLanes);
  if (first < width) visit(first, width - first);
}

TL_INLINE Ints lane_numbers() {
  Ints numbers = {};
  TL_UNROLL for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

TL_INLINE Vec keep_first(Vec value, long count, float filler) {
  return lane_numbers() < (int32_t)lesser(count, kLanes) ? value : splat(filler);
}

TL_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
TL_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// Reductions fold the upper half of the lanes onto the lower, until one is left.
template <class T, class Lanes, class Combine>
TL_INLINE T fold(Lanes value, Combine combine) {
  typedef T Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  memcpy(quads, &value, sizeof value);
  TL_UNROLL for (int half = kLanes / 8; half > 0; half /= 2)
    TL_UNROLL for (int i = 0; i < half; i++) quads[i] = combine(quads[i], quads[i + half]);
  const Quad pairs = combine(quads[0], Quad{quads[0][2], quads[0][3], quads[0][2], quads[0][3]});
  return combine(pairs, Quad{pairs[1], pairs[1], pairs[1], pairs[1]})[0];
}
TL_INLINE int32_t sum_of(Ints value) { return fold<uint32_t>(value, [](auto a, auto b) { return a + b; }); }
TL_INLINE int32_t max_of(Ints value) { return fold<int32_t>(value, [](auto a, auto b) { return a > b ? a : b; }); }
TL_INLINE float sum_of(Vec value) { return fold<float>(value, [](auto a, auto b) { return a + b; }); }
TL_INLINE float max_of(Vec value) { return fold<float>(value, [](auto a, auto b) { return a > b ? a : b; }); }

// Narrowing rounds to nearest, ties to even, as torch does.
TL_INLINE void narrow(float x, float* to) { *to = x; }

TL_INLINE void narrow(float x, BF16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

TL_INLINE void narrow(float x, F16* to) {
  const uint32_t bits = read<uint32_t>(&x), magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude >= 0x47800000) {
    half = x != x ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {
    const float aligned = fabsf(x) + 0.5f;  // floats near 0.5 are 2^-24 apart, like subnormal halves
    half = read<uint32_t>(&aligned) - 0x3f000000;
  } else {
    half = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  to->bits = half | (bits >> 16 & 0x8000);
}

// Calls `body` with a value of the C++ type that stands for `dtype`.
template <class Body>
TL_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) body(BF16{});
  else if (dtype == DType::f16) body(F16{});
  else body(float{});
}

template <long N>
struct Constant { static constexpr long value = N; };

// Calls `body` with `count` (1 to Most) as a compile-time constant.
template <long Most, class Body>
TL_INLINE void with_count(long count, Body body) {
  if (count == Most) body(Constant<Most>{});
  else if constexpr (Most > 1) with_count<Most - 1>(count, body);
}

// Cuts `rows` into register tiles of nearly equal height, since a very low one wastes the FMA units.
template <long Tallest = kTileRows, class Body>
TL_INLINE void for_row_tiles(long rows, Body body) {
  const long tiles = ceil_div(rows, Tallest), low = rows / tiles, taller = rows % tiles;
  for (long tile = 0, row = 0; tile < tiles; tile++) {
    const long height = low + (tile < taller);
    with_count<Tallest>(height, [&](auto constant) { body(constant, row, tile); });
    row += height;
  }
}

}  // namespace
}  // namespace tokenloom
