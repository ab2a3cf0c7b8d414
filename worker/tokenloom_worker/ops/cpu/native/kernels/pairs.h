// Quantized weights as 16-bit integers, to meet 16-bit inputs.
//
// Layout. Each word of coded.h's four codes becomes two words of two levels: those of its inputs 0 and 2, then of
// 1 and 3. The inputs are stored in that order too. An integer level has its zero taken off, and a codebook's is
// counted in units of kCodebookUnit.
#pragma once

#include "coded.h"
#include "dots.h"

namespace tokenloom {
namespace {

constexpr float kCodebookUnit = 0x1p-13f;
constexpr float kLargestFine = 8191;  // so that a span's sum of products fits 32 bits
constexpr float kLargestWord = 16383;  // so that an input plus a level fits 16 bits; see winograd.h
constexpr float kLongestRun = 32767;   // of inputs, as a vector

// The levels of four inputs, by pair and by vector.
struct Pairs { Ints of[2][2]; };

// Makes them from one panel's codes. `enter` names the panel and the group.
template <long Width, Levels Kind>
struct Decoding {
  Halves zeros[2];

  TL_INLINE Decoding(const Coding&) {}
  TL_INLINE void enter(const Coding& c, long panel, long group) {
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Ints zero = zeros_at(c, panel, group, v);
      zeros[v] = (Halves)(zero | zero << 16);
    }
  }
  TL_INLINE Pairs operator()(const char* codes) const {
    Pairs pairs;
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Bits words = read<Bits>(codes + (Width == 8 ? v * sizeof(Bits) : 0));
      TL_UNROLL for (long pair = 0; pair < 2; pair++)
        pairs.of[pair][v] = (Ints)((Halves)(words >> (8 * pair + (Width == 4 ? 4 * v : 0)) & ((1 << Width) - 1) * 0x10001) - zeros[v]);
    }
    return pairs;
  }
};

// A byte shuffle looks up a whole vector of codes at once, so the table is split into its low and its high bytes.
template <>
struct Decoding<4, Levels::codebook> {
#if defined(TL_WIDE)
  Wide low, high;

  static TL_INLINE Wide repeated(__m128i bytes) {
#if defined(TL_AVX2)
    return _mm256_broadcastsi128_si256(bytes);
#else
    return _mm512_maskz_broadcast_i32x4(0xffff, bytes);
#endif
  }
  TL_INLINE Decoding(const Coding& c) {
    __m128i bytes[2];
    for (long i = 0; i < 16; i += kLanes) {
      const Ints levels = __builtin_convertvector(load(c.codebook + i) * (1 / kCodebookUnit), Ints);
      store_bytes((char*)&bytes[0] + i, levels);
      store_bytes((char*)&bytes[1] + i, levels >> 8);
    }
    low = repeated(bytes[0]), high = repeated(bytes[1]);
  }
  TL_INLINE Pairs operator()(const char* codes) const {
    const Wide by_pair = repeated(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const Bits words = (Bits)TL_WIDE(shuffle_epi8)(read<Wide>(codes), by_pair);
    Pairs pairs;
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Wide own = (Wide)(words >> 4 * v & 0x0f0f0f0f);
      const Wide lows = TL_WIDE(shuffle_epi8)(low, own), highs = TL_WIDE(shuffle_epi8)(high, own);
      pairs.of[0][v] = (Ints)TL_WIDE(unpacklo_epi8)(lows, highs);
      pairs.of[1][v] = (Ints)TL_WIDE(unpackhi_epi8)(lows, highs);
    }
    return pairs;
  }
#else
  int16_t table[16];

  TL_INLINE Decoding(const Coding& c) {
    for (long i = 0; i < 16; i++) table[i] = (int16_t)(c.codebook[i] / kCodebookUnit);
  }
  TL_INLINE Pairs operator()(const char* codes) const {
    Halves levels[2][2];
    for (long i = 0; i < 4 * kLanes; i++)
      for (long v = 0; v < 2; v++) levels[i % 2][v][i / 2] = table[codes[i] >> 4 * v & 15];
    return read<Pairs>(levels);
  }
#endif
  TL_INLINE void enter(const Coding&, long, long) {}
};

template <class Body>
TL_INLINE void with_decoding(const Coding& c, Body body) {
  if (c.levels == Levels::codebook) body(Constant<4>{}, Decoding<4, Levels::codebook>(c));
  else if (c.bits == 4) body(Constant<4>{}, Decoding<4, Levels::integer>(c));
  else body(Constant<8>{}, Decoding<8, Levels::integer>(c));
}

// The group that a span is in, followed from one span to the next without dividing.
struct Group {
  long spans, index, left;

  TL_INLINE Group(const Coding& c, long span)
      : spans(c.groups > 1 ? c.group / kInputSpan : INT32_MAX), index(span ? span / spans : 0), left((index + 1) * spans - span) {}
  TL_INLINE void advance() {
    if (--left == 0) index++, left = spans;
  }
};

// Spans `begin` to `end` of a panel.
__attribute__((noinline)) void widen_pairs(const CodedArgs& a, long panel, long begin, long end, Pairs* out) {
  const Coding c = a.coding;
  with_decoding(c, [&](auto width, auto decode) {
    const char* codes = codes_at(a, panel, begin * kInputSpan);
    for (Group group(c, begin); begin < end; begin++, group.advance()) {
      decode.enter(c, panel, group.index);
      for (long i = 0; i < kInputSpan; i += 4, codes += kQuadBytes<width.value>) *out++ = decode(codes);
    }
  });
}

}  // namespace
}  // namespace tokenloom
