// The weights of block formats: codes of 2 to 6 bits, with scales, mins and super scales (`Coding.blocked` in ops/codes.py).
//
// Layout. Panels and words are those of coded.h. A panel is one stream of spans. A span is two strips of codes, then
// [groups, kPanel] scales, and then as many mins. Super scales and super mins lie apart, as [panels, super groups, kPanel].
//
// A strip has 16 inputs, so at 8 bits it would be 8 vectors: 4 words deep and 2 wide. It is as many vectors as a code has
// bits. The first codes lie in the low bits of those vectors' bytes. The bits that this leaves spare, taken vector by
// vector, hold the other codes one after another. So most codes take one mask to read, or a shift and a mask.
#pragma once

#include "dots.h"
#include "linear.h"

namespace tokenloom {
namespace {

constexpr long kStripWords = 8;  // for each lane, with a byte for each code

// Entries of a table of 16 bytes, for each byte of `codes`.
TL_INLINE Bits look_up(const uint8_t* table, Bits codes) {
#if defined(TL_AVX2)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (Wide)codes);
#elif defined(TL_WIDE)
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table)), (Wide)codes);
#elif defined(TL_NEON)
  return (Bits)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)codes);
#else
  uint8_t bytes[sizeof codes];
  for (size_t i = 0; i < sizeof codes; i++) bytes[i] = table[((const uint8_t*)&codes)[i]];
  return read<Bits>(bytes);
#endif
}

// Left to choose, GCC reads a vector from memory again for each use.
TL_INLINE Bits in_register(Bits words) {
#if defined(TL_AVX2)
  asm("" : "+x"(words));
#endif
  return words;
}

struct E8M0 { uint8_t exponent; };
struct Nibbles { uint8_t both; };  // a scale, and above it a min

TL_INLINE Vec load(const E8M0* from) { return (Vec)larger((load_bytes(from) & 255) << 23, Ints{} + (1 << 22)); }
TL_INLINE Vec load(const Nibbles* from) { return floats(load_bytes(from) & 15); }

constexpr DType dtype_of(F16) { return DType::f16; }
constexpr DType dtype_of(I8) { return DType::i8; }
constexpr DType dtype_of(F8) { return DType::f8; }
constexpr DType dtype_of(E8M0) { return DType::e8m0; }
constexpr DType dtype_of(Nibbles) { return DType::nibbles; }

// Those of one super group of a panel; ones if the format has none.
struct Supers {
  Vec scale[2], min[2];

  TL_INLINE void read(const Blocks& b, long panel, long index) {
    auto take = [&](const void* all, Vec (&both)[2], auto type) __attribute__((always_inline)) {
      const auto* at = (const decltype(type)*)all + (panel * b.supers + index) * kPanel;
      __builtin_prefetch(at + 8 * kPanel);
      both[0] = load(at), both[1] = load(at + kLanes);
    };
    auto either = [&](const void* all, Vec (&both)[2]) __attribute__((always_inline)) {
      if (!all) both[0] = both[1] = splat(1);
      else if (b.super_dtype == DType::f16) take(all, both, F16{});
      else take(all, both, 0.f);
    };
    either(b.super_scales, scale), either(b.super_mins, min);
  }
};

// A group's weights are (byte - middle) * unit * scale - min.
struct Factors { Vec scale[2], min[2]; };

// What a code stands for: itself less half its range, itself with a min, or a table's entry within 16 or 128 of the middle.
enum class Reading { centred, with_mins, small_table, large_table };

template <long Width, Reading Kind, long Group, class Scale>
struct Format {
  static constexpr bool kMins = Kind == Reading::with_mins, kTable = Kind >= Reading::small_table, kLarge = Kind == Reading::large_table;
  static constexpr bool kNibbles = dtype_of(Scale{}) == DType::nibbles;
  static constexpr long kWidth = Width, kGroup = Group, kGroups = kInputSpan / Group, kStripBytes = Width * sizeof(Bits);
  static constexpr long kSpanBytes = 2 * kStripBytes + kGroups * kPanel * sizeof(Scale) * (kMins && !kNibbles ? 2 : 1);

  static bool is(const Coding& c) {
    const Reading kind = c.blocks.mins ? Reading::with_mins : c.levels == Levels::integer ? Reading::centred
                         : c.blocks.middle == 128 ? Reading::large_table : Reading::small_table;
    return c.bits == Width && kind == Kind && c.group == Group && c.scale_dtype == dtype_of(Scale{});
  }

  // Vector `Index` of a strip's 8, from bit `Done` of its codes up.
  template <long Index, long Done = 0>
  static TL_INLINE Bits codes(const Bits (&strip)[Width]) {
    constexpr long kSpare = 8 - Width, kAt = (Index - Width) * Width + Done;
    constexpr long kVector = Index < Width ? Index : kAt / kSpare, kLow = Index < Width ? 0 : Width + kAt % kSpare;
    constexpr long kCount = Width - Done < 8 - kLow ? Width - Done : 8 - kLow;
    const Bits piece = strip[kVector] >> (kLow - Done) & (((1u << kCount) - 1) << Done) * 0x01010101u;
    if constexpr (Done + kCount == Width) return piece;
    else return piece | codes<Index, Done + kCount>(strip);
  }

  // Calls use(quad, bytes of both vectors) for a strip's four words of inputs, in order.
  template <class Use>
  static TL_INLINE void each_quad(const char* stored, const uint8_t* table, Use use) {
    Bits strip[Width];
    TL_UNROLL for (long i = 0; i < Width; i++) strip[i] = in_register(read<Bits>(stored + i * sizeof(Bits)));
    quads_from<0>(strip, table, use);
  }
  template <long Quad, class Use>
  static TL_INLINE void quads_from(const Bits (&strip)[Width], const uint8_t* table, Use use) {
    Bits bytes[2] = {codes<2 * Quad>(strip), codes<2 * Quad + 1>(strip)};
    if (kTable) bytes[0] = look_up(table, bytes[0]), bytes[1] = look_up(table, bytes[1]);
    use(Quad, bytes);
    if constexpr (Quad < 3) quads_from<Quad + 1>(strip, table, use);
  }

  // A min is counted from code `middle`, which is 0 unless the codes have over 4 bits.
  static TL_INLINE Factors factors(const char* span, long group, const Supers& supers, float middle) {
    constexpr bool kSupers = sizeof(Scale) == 1 && dtype_of(Scale{}) != DType::e8m0;
    Factors own = {};
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Scale* at = (const Scale*)(span + 2 * kStripBytes) + group * kPanel + v * kLanes;
      own.scale[v] = kSupers ? load(at) * supers.scale[v] : load(at);
      if (kMins) own.min[v] = kNibbles ? floats(load_bytes(at) >> 4 & 15) : load(at + kGroups * kPanel);
      if (kMins && kSupers) own.min[v] *= supers.min[v];
      if (kMins && Width > 4) own.min[v] = madd(splat(-middle), own.scale[v], own.min[v]);
    }
    return own;
  }
};

// Calls `body` with the coding's format, and says whether there is one.
template <class Body>
TL_INLINE bool with_format(const Coding& c, Body body) {
  auto among = [&](auto... formats) __attribute__((always_inline)) { return ((formats.is(c) && (body(formats), true)) || ...); };
  using enum Reading;
  return among(Format<4, centred, 32, I8>{},        // int4
               Format<5, centred, 32, I8>{},        // its sensitive matrices
               Format<4, with_mins, 32, I8>{},      // Q4_K
               Format<6, centred, 16, I8>{},        // Q6_K
               Format<5, centred, 32, F16>{},       // Q5_0
               Format<5, with_mins, 32, I8>{},      // Q5_K
               Format<3, centred, 16, I8>{},        // Q3_K
               Format<2, with_mins, 16, Nibbles>{}, // Q2_K
               Format<4, with_mins, 32, F16>{},     // Q4_1
               Format<5, with_mins, 32, F16>{},     // Q5_1
               Format<4, large_table, 32, F16>{},   // IQ4_NL
               Format<4, large_table, 32, I8>{},    // IQ4_XS
               Format<4, small_table, 32, E8M0>{},  // MXFP4
               Format<4, small_table, 16, F8>{});   // NVFP4
}

// The bytes of a span of a panel, or 0 if no kernel reads this coding.
long block_span_bytes(const Coding& c) {
  long bytes = 0;
  with_format(c, [&](auto format) { bytes = format.kSpanBytes; });
  return bytes;
}

TL_INLINE const char* span_at(const CodedArgs& a, long panel, long span) {
  return (const char*)a.weight.data + panel * a.weight.panel_bytes + span * a.coding.blocks.span_bytes;
}

// Spans `begin` to `end` of a panel, as a byte for each code and the factors of each group.
__attribute__((noinline)) void unpack_blocks(const CodedArgs& a, long panel, long begin, long end, float middle, Bits* bytes, Factors* factors) {
  const Blocks b = a.coding.blocks;
  const char* span = span_at(a, panel, begin);
  with_format(a.coding, [&](auto format) __attribute__((always_inline)) {
    for (long super = begin / b.super_spans; begin < end; super++) {
      Supers supers;
      supers.read(b, panel, super);
      for (const long stop = lesser(end, (super + 1) * b.super_spans); begin < stop; begin++, span += format.kSpanBytes) {
        _Pragma("GCC unroll 1") for (long strip = 0; strip < 2; strip++)
          format.each_quad(span + strip * format.kStripBytes, b.table, [&](long, const Bits (&both)[2]) __attribute__((always_inline)) { *bytes++ = both[0], *bytes++ = both[1]; });
        for (long group = 0; group < format.kGroups; group++, factors++) {
          const Factors own = format.factors(span, group, supers, middle);
          factors->scale[0] = own.scale[0], factors->scale[1] = own.scale[1];
          if (format.kMins) factors->min[0] = own.min[0], factors->min[1] = own.min[1];
        }
      }
    }
  });
}

// As `widen_panel` in coded.h, with the very values of `Codes.widen`. It writes whole spans, and `begin` starts one.
__attribute__((noinline)) void widen_blocks(const CodedArgs& a, long panel, long begin, long end, float* out) {
  const Blocks& b = a.coding.blocks;
  const int middle = b.mins ? 0 : b.middle;
  for (long span = begin / kInputSpan; span * kInputSpan < end; span++) {
    Factors factors[2];
    Bits bytes[2 * kStripWords];
    unpack_blocks(a, panel, span, span + 1, 0, bytes, factors);
    for (long quad = 0; quad < kInputSpan / 4; quad++, out += 4 * kPanel) {
      const Factors& own = factors[4 * quad >= a.coding.group];
      TL_UNROLL for (long i = 0; i < 8; i++) {
        const Vec weight = floats((Ints)(bytes[2 * quad + i % 2] >> i / 2 * 8 & 255) - middle) * b.unit * own.scale[i % 2];
        store(out + i * kLanes, b.mins ? weight - own.min[i % 2] : weight);
      }
    }
  }
}

}  // namespace
}  // namespace tokenloom
