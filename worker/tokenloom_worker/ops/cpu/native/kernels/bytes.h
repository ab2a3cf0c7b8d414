// Eight-bit values: rounding to them, and widening them.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kLanes)));
struct I8 { int8_t value; };
struct F8 { uint8_t bits; };  // e4m3

#if defined(TL_AVX512)
#define TL_WIDE(name) _mm512_##name
typedef __m512i Wide;
#elif defined(TL_AVX2)
#define TL_WIDE(name) _mm256_##name
typedef __m256i Wide;
#endif

TL_INLINE Vec floats(Ints value) { return __builtin_convertvector(value, Vec); }

// As a float, since some CPUs broadcast only those without the help of a vector unit.
TL_INLINE Ints splat_word(const void* from) {
#if defined(TL_AVX2)
  Ints words;
  asm("vbroadcastss %1, %0" : "=x"(words) : "m"(*(const char(*)[4])from));
  return words;
#else
  return Ints{} + read<int32_t>(from);
#endif
}

// A byte for each lane, sign-extended.
TL_INLINE Ints load_bytes(const void* from) {
#if defined(TL_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(TL_WIDE)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

// Each lane's lowest byte.
TL_INLINE void store_bytes(void* to, Ints values) {
#if defined(TL_AVX2)
  const Wide lowest = _mm256_shuffle_epi8((Wide)values, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256(lowest, 1)));
#else
  const Bytes bytes = __builtin_convertvector(values, Bytes);
  memcpy(to, &bytes, sizeof bytes);
#endif
}

// The e4m3 number in each word's top byte. It takes no subnormal float on the way, since those are slow.
TL_INLINE Vec e4m3_on_top(Bits words) {
  const Vec normal = (Vec)((words >> 4 & 0x07f00000) + (120 << 23));
  const Vec subnormal = madd(normal, splat(2), splat(-0x1p-6f));
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (words & 0x80000000));
}

TL_INLINE Vec load(const I8* from) { return floats(load_bytes(from)); }

TL_INLINE Vec load(const F8* from) {
#if defined(TL_WIDE)  // shifted, it is a float16 with a smaller exponent
#if defined(TL_AVX2)
  const Shorts extended = (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  const Shorts extended = (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from));
#endif
  const Shorts halves = extended << 7 & 0xbfff;
  return load((const F16*)&halves) * 256.f;
#else
  return e4m3_on_top((Bits)load_bytes(from) << 24);
#endif
}

constexpr float largest(I8) { return 127; }
constexpr float largest(F8) { return 448; }
constexpr float kToInteger = 0x1.8p23f;  // a sum with this has the nearest integer in its low bits

template <class T>
TL_INLINE T inverse_of(T step) { return step > 1e-37f ? 1.f / step : T{}; }
TL_INLINE Vec clamp(Vec x, float limit) { return x > limit ? splat(limit) : larger(x, splat(-limit)); }

// The largest magnitude so far, or NaN once a value is not finite, so that rounding hides no overflow.
struct Peak {
  Vec best = {}, poison = {};
  TL_INLINE void add(Vec x) { best = larger(magnitude(x), best), poison += x * 0.f; }
  TL_INLINE float value() const { return max_of(best) + sum_of(poison); }
};

// These two take a value in range.
TL_INLINE void narrow(float x, I8* to) {
  x += kToInteger;
  to->value = (int8_t)read<int32_t>(&x);
}

TL_INLINE void narrow(float x, F8* to) {
  const uint32_t bits = read<uint32_t>(&x), size = bits & 0x7fffffff;
  const float small = fabsf(x) * 512 + kToInteger;
  to->bits = (size < 121u << 23 ? read<uint32_t>(&small) & 15 : (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20) |
             (bits >> 24 & 0x80);
}

template <class Body>
TL_INLINE void with_cache_type(DType dtype, Body body) {
  if (dtype == DType::i8) body(I8{});
  else if (dtype == DType::f8) body(F8{});
  else with_type(dtype, body);
}

}  // namespace
}  // namespace tokenloom
