// Matrix multiplication of float activations with quantized weights.
//
// Layout. The outputs are cut into the panels of linear.h. A word holds the codes of four consecutive inputs for
// one output: a panel is [depth / 4, 2, kLanes] words at 8 bits. At 4 bits it is [depth / 4, kLanes] words, with the
// first vector's codes in the low half of each byte. Depth is padded to whole spans. Scales and zeros are
// [panels, groups, kPanel].
//
// Order. A weight is (level - zero) * scale in float32, and from there on all is as in linear.h. Few rows widen
// the weights in registers; more rows share a widened piece of a panel, which stays in L1.
#pragma once

#include "block_codes.h"

namespace tokenloom {
namespace {

constexpr long kWidenedDepth = 256;
constexpr long kFewCodedRows = kTileRows / 3;

template <long Width>
constexpr long kQuadBytes = kPanel * Width / 2;

TL_INLINE const char* codes_at(const CodedArgs& a, long panel, long k) {
  return (const char*)a.weight.data + panel * a.weight.panel_bytes + k * kPanel * a.coding.bits / 8;
}

TL_INLINE Vec scales_at(const Coding& c, long panel, long group, long vector) {
  Vec scales;
  with_type(c.scale_dtype, [&](auto type) __attribute__((always_inline)) {
    const auto* at = (const decltype(type)*)c.scales + (panel * c.groups + group) * kPanel + vector * kLanes;
    if (vector == 0) __builtin_prefetch(at + 8 * kPanel, 0, 2);
    scales = load(at);
  });
  return scales;
}

TL_INLINE void both_scales(const Coding& c, long panel, long group, Vec (&scales)[2]) {
  with_type(c.scale_dtype, [&](auto type) __attribute__((always_inline)) {
    const auto* at = (const decltype(type)*)c.scales + (panel * c.groups + group) * kPanel;
    __builtin_prefetch(at + 8 * kPanel, 0, 2);
    scales[0] = load(at), scales[1] = load(at + kLanes);
  });
}

// For a weight with one scale an output.
TL_INLINE void scale_sums(const Coding& c, long panel, long rows, float* sums) {
  Vec scales[2];
  both_scales(c, panel, 0, scales);
  for (long r = 0; r < rows; r++, sums += kPanel) store(sums, load(sums) * scales[0]), store(sums + kLanes, load(sums + kLanes) * scales[1]);
}

TL_INLINE Ints zeros_at(const Coding& c, long panel, long group, long vector) {
  if (!c.zeros) return Ints{} + (1 << (c.bits - 1));
  const uint8_t* at = c.zeros + (panel * c.groups + group) * kPanel + vector * kLanes;
  if (vector == 0) __builtin_prefetch(at + 8 * kPanel, 0, 2);
  return load_bytes(at) & 255;
}

// The entry of a table of 16 that each word's lowest four bits name.
struct Codebook {
  Vec entries[16 / kLanes];

  TL_INLINE Vec operator[](Bits words) const {
#if defined(TL_AVX2)
    const Vec low = _mm256_permutevar8x32_ps(entries[0], (Wide)words), high = _mm256_permutevar8x32_ps(entries[1], (Wide)words);
    return _mm256_blendv_ps(low, high, (Vec)(words << 28));
#elif defined(TL_WIDE)
    return _mm512_maskz_permutexvar_ps(0xffff, (Wide)words, entries[0]);
#else
    Vec found;
    for (long i = 0; i < kLanes; i++) found[i] = read<float>((const float*)entries + (words[i] & 15));
    return found;
#endif
  }
};

// Calls use(k, p, low, high) with the weights of inputs `begin` to `end`, in order, for P panels that lie `apart`.
template <long Width, Levels Kind, long P, class Use>
TL_INLINE void each_weight(const CodedArgs& a, long panel, long apart, long begin, long end, Use use) {
  const Coding& c = a.coding;
  const Codebook book = Width == 4 ? read<Codebook>(c.codebook) : Codebook{};
  const long stride = apart * a.weight.panel_bytes;
  const char* codes = codes_at(a, panel, begin);
  for (long k = begin, group = begin / c.group; k < end; group++) {
    Vec scale[P][2], zero[P][2];
    TL_UNROLL for (long i = 0; i < 2 * P; i++) {
      scale[i / 2][i % 2] = scales_at(c, panel + i / 2 * apart, group, i % 2);
      if constexpr (Kind == Levels::integer) zero[i / 2][i % 2] = floats(zeros_at(c, panel + i / 2 * apart, group, i % 2));
    }
    auto weight = [&](long p, long v, long byte) __attribute__((always_inline)) {
      const Bits words = read<Bits>(codes + p * stride + (Width == 8 ? v * sizeof(Bits) : 0));
      const Bits code = words >> (8 * byte + (Width == 4 ? 4 * v : 0));
      if constexpr (Kind == Levels::e4m3) return e4m3_on_top(words << (24 - 8 * byte)) * scale[p][v];
      else if constexpr (Kind == Levels::codebook) return book[code] * scale[p][v];
      else return ((Width == 4 && kLanes == 16 ? book[code] : floats((Ints)code & ((1 << Width) - 1))) - zero[p][v]) * scale[p][v];
    };
    const long stop = lesser(end, (group + 1) * c.group);
    for (; k + 4 <= stop; k += 4, codes += kQuadBytes<Width>) {
      TL_UNROLL for (long p = 0; p < P; p++)
        TL_UNROLL for (long line = 0; line < kQuadBytes<Width>; line += 64) __builtin_prefetch(codes + p * stride + kStreamAhead + line, 0, 2);
      TL_UNROLL for (long byte = 0; byte < 4; byte++)
        TL_UNROLL for (long p = 0; p < P; p++) use(k + byte, p, weight(p, 0, byte), weight(p, 1, byte));
    }
    for (; k < stop; k++) TL_UNROLL for (long p = 0; p < P; p++) use(k, p, weight(p, 0, k % 4), weight(p, 1, k % 4));
  }
}

template <Levels Kind>
struct Leveled { static constexpr Levels value = Kind; };

template <class Body>
TL_INLINE void with_coding(const Coding& c, Body body) {
  if (c.levels == Levels::e4m3) body(Constant<8>{}, Leveled<Levels::e4m3>{});
  else if (c.levels == Levels::codebook) body(Constant<4>{}, Leveled<Levels::codebook>{});
  else if (c.bits == 4) body(Constant<4>{}, Leveled<Levels::integer>{});
  else body(Constant<8>{}, Leveled<Levels::integer>{});
}

// A float32 piece of a panel. `begin` is a multiple of 4.
__attribute__((noinline)) void widen_panel(const CodedArgs& a, long panel, long begin, long end, float* out) {
  if (a.coding.blocks.span_bytes) return widen_blocks(a, panel, begin, end, out);
  with_coding(a.coding, [&](auto width, auto kind) {
    each_weight<width.value, kind.value, 1>(a, panel, 0, begin, end, [=](long k, long, Vec low, Vec high) __attribute__((always_inline)) {
      store(out + (k - begin) * kPanel, low);
      store(out + (k - begin) * kPanel + kLanes, high);
    });
  });
}

template <long R, long P, long Width, Levels Kind>
__attribute__((noinline)) void multiply_coded(const CodedArgs& a, long panel, long apart, float* results) {
  Sums<R, P> sums(results, true);
  const Rows x = a.x;
  each_weight<Width, Kind, P>(a, panel, apart, 0, a.weight.depth, [&](long k, long p, Vec low, Vec high) __attribute__((always_inline)) {
    TL_UNROLL for (long r = 0; r < R; r++) {
      const Vec input = splat(x.data[r * x.stride + k]);
      accumulate(sums.of[r][p][0], input, low);
      accumulate(sums.of[r][p][1], input, high);
    }
  });
  sums.save(results);
}

void coded_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  if (a.rows <= kFewCodedRows && !a.coding.blocks.span_bytes) {
    with_count<kFewCodedRows>(a.rows, [&](auto height) {
      constexpr long kStreams = height.value <= kLanes / 8 ? 2 : 1;  // each has its scales and zeros in registers
      const long together = lesser(kStreams, tile.streams), apart = tile.apart;
      for (long stream = 0; stream < tile.streams; stream += together) {
        for (long panel = tile.first_panel + stream * apart; panel < tile.end_panel + stream * apart; panel++) {
          with_coding(a.coding, [&](auto width, auto kind) {
            if (together == 1) multiply_coded<height.value, 1, width.value, kind.value>(a, panel, apart, scratch);
            else multiply_coded<height.value, kStreams, width.value, kind.value>(a, panel, apart, scratch);
          });
          for (long p = 0; p < together; p++) finish_panel(a, panel + p * apart, 0, a.rows, scratch + p * kBlockRows * kPanel);
        }
      }
    });
    return;
  }
  float* widened = scratch + kTilePanels * kBlockRows * kPanel;
  const long count = tile.end_panel - tile.first_panel;
  for (long block = 0; block < a.weight.depth; block += kBlockDepth) {
    for (long place = 0; place < count * tile.streams; place++) {
      const long panel = tile.first_panel + place % count + place / count * tile.apart;
      float* sums = scratch + place * kBlockRows * kPanel;
      for (long k = block; k < lesser(block + kBlockDepth, a.weight.depth); k += kWidenedDepth) {
        const long depth = lesser(kWidenedDepth, a.weight.depth - k);
        const bool last = k + depth == a.weight.depth;
        widen_panel(a, panel, k, k + depth, widened);
        for_row_tiles(tile.rows, [&](auto height, long row, long) {
          if (last) fetch_outputs(a, panel, tile.first_row + row, height.value);
          multiply<height.value, 1>(Product<float>{a.x.data + (tile.first_row + row) * a.x.stride + k, a.x.stride, widened, 0, depth,
                                                          sums + row * kPanel, k == 0, codes_at(a, panel, k + depth), kPanel * a.coding.bits / 4});
        });
        if (last) finish_panel(a, panel, tile.first_row, tile.rows, sums);
      }
    }
  }
}

void embed_codes(const CodedArgs& a, long id, long row) {
  float widened[kInputSpan * kPanel];
  for (long first = 0; first < a.weight.depth; first += kInputSpan) {
    const long end = lesser(first + kInputSpan, a.weight.depth);
    widen_panel(a, id / kPanel, first, end, widened);
    for (long k = first; k < end; k++) {
      const float value = widened[(k - first) * kPanel + id % kPanel];
      a.out.data[row * a.out.stride + k] = a.residual.data ? value + a.residual.data[row * a.residual.stride + k] : value;
    }
  }
}

}  // namespace
}  // namespace tokenloom
