// Matrix multiplication in integers: activations rounded to 8 or 14 bits, with the quantized weights of coded.h.
//
// Layout. The rounded activations are [spans, rows] records, so that one pointer reaches all of a register tile's.
// Their values are bytes, or 16-bit integers in the order of pairs.h. After them, each row has a list of its
// outliers' columns, which ends in -1.
//
// Order. A run of inputs with one step is summed exactly: one span, or with a step for the whole row, the spans up
// to the next multiple of kRunSpans. The runs, times their steps and any group's scale, make one chain of
// multiply-adds. The row's outliers follow in that chain, and then comes any scale for the whole output.
#pragma once

#include "pairs.h"

namespace tokenloom {
namespace {

constexpr long kRunSpans = 96;
constexpr long kWidenedSpans = kBlockDepth / kInputSpan;
// Without the dot-product instruction, operands take more of AVX2's few registers.
constexpr long kRoundedRows = kLanes == 16 ? kTileRows : 4;

typedef RoundedSpan<int8_t> ByteSpan;
typedef RoundedSpan<int16_t> PairSpan;

TL_INLINE bool by_span(const CodedArgs& a) { return a.rounding.steps == Steps::span || a.rounding.steps == Steps::fine; }

TL_INLINE bool in_pairs(const CodedArgs& a) { return a.rounding.steps == Steps::fine; }

template <class Record>
TL_INLINE Record* rounded(const CodedArgs& a, long span, long row) { return (Record*)*a.workspace + span * a.rows + row; }

TL_INLINE int32_t* outliers(const CodedArgs& a, long row) {
  return (int32_t*)rounded<PairSpan>(a, ceil_div(a.weight.depth, kInputSpan), 0) + row * (a.weight.depth + 1);
}

TL_INLINE int bias_of(const Coding& c) { return c.bits == 4 ? Quad<4>::kBias : Quad<8>::kBias; }

template <class Record>
void round_row_to(const CodedArgs& a, long row) {
  constexpr bool kBytes = sizeof(Record) == sizeof(ByteSpan);
  const Rounding rounding = a.rounding;
  const float* x = a.x.data + row * a.x.stride;
  const long depth = a.weight.depth, spans = ceil_div(depth, kInputSpan);
  const bool spanned = by_span(a);
  const float limit = kBytes ? largest(I8{}) : kLargestFine;
  const float unit = a.coding.levels == Levels::codebook ? kCodebookUnit : 1;
  // With zeros the offset is the sum's negative, which the kernel multiplies by each of them.
  const int offset_factor = a.coding.zeros ? -1 : bias_of(a.coding) - (1 << (a.coding.bits - 1));
  auto inputs = [&](long k) __attribute__((always_inline)) {
    const Vec values = k < depth ? load_up_to(x + k, depth - k) : Vec{};
    if (!rounding.outliers) return values;
    return magnitude(values) >= rounding.outliers ? Vec{} : values;
  };
  auto peak_of = [&](long begin, long end) __attribute__((always_inline)) {
    Peak peak;
    for (long k = begin; k < end; k += kLanes) peak.add(inputs(k));
    return peak.value();
  };
  float step = spanned ? 0 : peak_of(0, depth) / limit;
  if (rounding.steps == Steps::fixed) step = step * 0 + rounding.step;
  // All steps first: one waits for a long chain of instructions, and these loops are short enough to overlap them.
  for (long span = 0; span < spans; span++)
    rounded<Record>(a, span, row)->step = spanned ? peak_of(span * kInputSpan, (span + 1) * kInputSpan) / limit : step;

  for (long span = 0; span < spans; span++) {
    Record& record = *rounded<Record>(a, span, row);
    const float inverse = inverse_of(record.step);
    Vec total = {};
    TL_UNROLL for (long i = 0; i < kInputSpan; i += kLanes) {
      const Vec shifted = clamp(inputs(span * kInputSpan + i) * inverse, limit) + kToInteger;
      if constexpr (kBytes) store_bytes(record.values + i, (Ints)shifted), total += shifted - kToInteger;
      else store_pairs(record.values + i, (Ints)shifted);
    }
    record.step *= unit;
    if constexpr (kBytes) {
      record.offset = (int32_t)sum_of(total) * offset_factor;
      if (!spanned && span % kRunSpans) rounded<Record>(a, span - span % kRunSpans, row)->offset += record.offset;
    }
  }
  if (!rounding.outliers) return;
  int32_t* listed = outliers(a, row);
  for (long k = 0; k < depth; k++)
    if (fabsf(x[k]) >= rounding.outliers) *listed++ = k;
  *listed = -1;
}

void round_row(const CodedArgs& a, long row) { (in_pairs(a) ? round_row_to<PairSpan> : round_row_to<ByteSpan>)(a, row); }

// One register tile's work: spans `begin` to `end` of some rows and some neighbouring panels, to be added to `sums`.
struct Run {
  long panel, row, begin, end;
  float* sums;
  const char* ahead;  // as in `Product`, with a step for each four inputs
  long ahead_step;
};

// The exact sums of one run, for R rows and P panels.
template <long R, long P>
struct Dots {
  Ints of[R][P][2];

  template <class Visit>
  static TL_INLINE void each(Visit visit) {
    TL_UNROLL for (long p = 0; p < P; p++) TL_UNROLL for (long v = 0; v < 2; v++) visit(p, v);
  }
  static TL_INLINE float* at(float* sums, long r, long p, long v) { return sums + (p * kBlockRows + r) * kPanel + v * kLanes; }
  static TL_INLINE void start(const Run& job) {
    if (job.begin == 0) each([&](long p, long v) { TL_UNROLL for (long r = 0; r < R; r++) store(at(job.sums, r, p, v), Vec{}); });
  }

  // `exact` gives a sum its final form. Hiding the pointers keeps GCC from holding values it has no registers for.
  template <bool Grouped, class Record, class Exact>
  TL_INLINE void add_to(const Run& job, const Coding& c, long group, const Record* x, Exact exact) const {
    float* sums = job.sums;
    TL_UNROLL for (long p = 0; p < P; p++) {
      Vec scales[2] = {splat(1), splat(1)};
      if (Grouped && c.groups > 1) both_scales(c, job.panel + p, group, scales);
      TL_UNROLL for (long r = 0; r < R; r++) {
        asm volatile("" : "+r"(sums), "+r"(x));
        const Vec step = splat(x[r].step);
        TL_UNROLL for (long v = 0; v < 2; v++)
          store(at(sums, r, p, v), madd(floats(exact(of[r][p][v], x[r], p, v)), Grouped ? step * scales[v] : step, load(at(sums, r, p, v))));
      }
    }
  }
  TL_INLINE void add_to(const Run& job, const Coding& c, long group, const PairSpan* x) const {
    add_to<true>(job, c, group, x, [](Ints dot, const PairSpan&, long, long) { return dot; });
  }
};

// The codes are `Stored` bits apart: 4-bit ones may have been spread over bytes.
template <long R, long P, long Width, long Stored = Width>
__attribute__((noinline)) void multiply_bytes(const CodedArgs& a, Run job, const char* codes) {
  const Coding c = a.coding;
  const long stride = a.weight.panel_bytes, rows = a.rows, run = by_span(a) ? 1 : job.end - job.begin;
  const ByteSpan* x = rounded<ByteSpan>(a, job.begin, job.row);
  Dots<R, P>::start(job);

  Group group(c, job.begin);
  for (long span = job.begin; span < job.end; span += run, group.advance()) {
    const ByteSpan* first = x;
    Dots<R, P> dots = {};
    for (const ByteSpan* stop = x + run * rows; x != stop; x += rows) {
      TL_UNROLL for (long i = 0; i < kInputSpan; i += 4, codes += kQuadBytes<Stored>, job.ahead += job.ahead_step) {
        TL_UNROLL for (long p = 0; p < P; p++) {
          TL_UNROLL for (long line = 0; line < kQuadBytes<Width>; line += 64) __builtin_prefetch(job.ahead + p * stride + line, 0, 2);
          const Bits words = read<Bits>(codes + p * stride);
          Quad<Width> low, high;
          low.set(Stored == 4 ? words & 0x0f0f0f0f : words);
          high.set(Stored == 4 ? words >> 4 & 0x0f0f0f0f : read<Bits>(codes + p * stride + sizeof words));
          TL_UNROLL for (long r = 0; r < R; r++) {
            const Ints inputs = splat_word(x[r].values + i);
            low.add(dots.of[r][p][0], inputs);
            high.add(dots.of[r][p][1], inputs);
          }
        }
      }
    }
    auto settled = [](Ints dot) __attribute__((always_inline)) {
      if constexpr (Quad<Width>::kSettled) return dot;
      else return Quad<Width>::settle(dot);
    };
    auto centred = [&](Ints dot, const ByteSpan& own, long, long) __attribute__((always_inline)) {
      if constexpr (Quad<Width>::kBias == 1 << (Width - 1)) return dot;
      else return settled(dot) + splat_word(&own.offset);
    };
    if (c.zeros) {
      dots.template add_to<true>(job, c, group.index, first, [&](Ints dot, const ByteSpan& own, long p, long v) __attribute__((always_inline)) {
        return settled(dot) + small_product(zeros_at(c, job.panel + p, group.index, v) - Quad<Width>::kBias, splat_word(&own.offset));
      });
    } else if (Width == 8 && c.groups == 1) {
      dots.template add_to<false>(job, c, group.index, first, centred);
    } else {
      dots.template add_to<true>(job, c, group.index, first, centred);
    }
  }
}

// Few rows widen the weights in registers.
template <long R, long P, long Width, class Decode>
__attribute__((noinline)) void multiply_decoding(const CodedArgs& a, Run job, Decode decode) {
  const Coding c = a.coding;
  const long stride = a.weight.panel_bytes, rows = a.rows;
  const char* codes = codes_at(a, job.panel, job.begin * kInputSpan);
  const PairSpan* x = rounded<PairSpan>(a, job.begin, job.row);
  Run own = job;
  Dots<R, P>::start(job);

  Group group(c, job.begin);
  for (long span = job.begin; span < job.end; span++, x += rows, group.advance()) {
    _Pragma("GCC unroll 1") for (long p = 0; p < P; p++) {
      Dots<R, 1> dots = {};
      own.panel = job.panel + p, own.sums = dots.at(job.sums, 0, p, 0);
      decode.enter(c, own.panel, group.index);
      TL_UNROLL for (long line = 0; line < kInputSpan / 4 * kQuadBytes<Width>; line += 64) __builtin_prefetch(job.ahead + p * stride + line, 0, 2);
      TL_UNROLL for (long i = 0; i < kInputSpan; i += 4) {
        const Pairs levels = decode(codes + p * stride + i / 4 * kQuadBytes<Width>);
        TL_UNROLL for (long pair = 0; pair < 2; pair++) {
          TL_UNROLL for (long r = 0; r < R; r++) {
            const Ints inputs = splat_word(x[r].values + i + 2 * pair);
            TL_UNROLL for (long v = 0; v < 2; v++) add_pairs(dots.of[r][0][v], levels.of[pair][v], inputs);
          }
        }
      }
      dots.add_to(own, c, group.index, x);
    }
    codes += kInputSpan / 4 * kQuadBytes<Width>, job.ahead += kInputSpan / 4 * kQuadBytes<Width>;
  }
}

// More rows share a widened piece of a panel.
template <long R>
__attribute__((noinline)) void multiply_widened(const CodedArgs& a, Run job, const Ints* levels) {
  const Coding c = a.coding;
  const long rows = a.rows;
  const PairSpan* x = rounded<PairSpan>(a, job.begin, job.row);
  Dots<R, 1>::start(job);

  Group group(c, job.begin);
  for (long span = job.begin; span < job.end; span++, x += rows, group.advance()) {
    Dots<R, 1> dots = {};
    TL_UNROLL for (long i = 0; i < kInputSpan; i += 2, levels += 2, job.ahead += job.ahead_step / 2) {
      __builtin_prefetch(job.ahead, 0, 2);
      const Ints low = levels[0], high = levels[1];
      TL_UNROLL for (long r = 0; r < R; r++) {
        const Ints inputs = splat_word(x[r].values + i);
        add_pairs(dots.of[r][0][0], low, inputs);
        add_pairs(dots.of[r][0][1], high, inputs);
      }
    }
    dots.add_to(job, c, group.index, x);
  }
}

void finish_rounded(const CodedArgs& a, long panel, const Tile& tile, float* sums) {
  for (long v = 0; a.coding.groups == 1 && v < 2; v++) {
    const Vec scale = scales_at(a.coding, panel, 0, v);
    for (long r = 0, row = tile.first_row; r < tile.rows; r++, row++) {
      Vec sum = load(sums + r * kPanel + v * kLanes);
      for (long i = 0, k; a.rounding.outliers && (k = outliers(a, row)[i]) >= 0; i++) {
        const Bits words = read<Bits>(codes_at(a, panel, k - k % 4) + v * sizeof(Bits));
        sum = madd(floats((Ints)(words >> (k % 4 * 8) & 255) - 128), splat(a.x.data[row * a.x.stride + k]), sum);
      }
      store(sums + r * kPanel + v * kLanes, sum * scale);
    }
  }
  finish_panel(a, panel, tile.first_row, tile.rows, sums);
}

// Calls multiply(height, panels, run, index) for each register tile of up to `Tallest` rows, `block` spans at a time.
template <long Tallest, class Multiply>
TL_INLINE void for_runs(const CodedArgs& a, const Tile& tile, long block, long streams, float* scratch, Multiply multiply) {
  const long spans = ceil_div(a.weight.depth, kInputSpan);
  const long ahead_step = 2 * ceil_div(kPanel * a.coding.bits / 4, ceil_div(tile.rows, Tallest));
  for (long begin = 0; begin < spans; begin += block) {
    const long end = lesser(begin + block, spans);
    for (long panel = tile.first_panel, together; panel < tile.end_panel; panel += together) {
      together = panel + streams <= tile.end_panel ? streams : 1;
      float* sums = scratch + (panel - tile.first_panel) * kBlockRows * kPanel;
      // The panels that are next, since at these widths one is often shorter than a stream's lead should be.
      const bool again = panel + together == tile.end_panel && end < spans;
      const char* ahead = again ? codes_at(a, tile.first_panel, end * kInputSpan)
                                : codes_at(a, panel + together, panel + together == tile.end_panel ? 0 : begin * kInputSpan);
      for_row_tiles<Tallest>(tile.rows, [&](auto height, long row, long index) {
        if (end == spans) fetch_outputs(a, panel, tile.first_row + row, height.value);
        const char* own = ahead + index * ahead_step * (end - begin) * kInputSpan / 4;
        multiply(height, together, Run{panel, tile.first_row + row, begin, end, sums + row * kPanel, own, ahead_step}, index);
      });
      for (long p = 0; end == spans && p < together; p++) finish_rounded(a, panel + p, tile, sums + p * kBlockRows * kPanel);
    }
  }
}

template <long Width>
void tile_of_bytes(const CodedArgs& a, const Tile& tile, float* scratch) {
  for_runs<kRoundedRows>(a, tile, kRunSpans, streams_for(tile.rows), scratch, [&](auto height, long panels, const Run& run, long) {
    auto multiply = panels == 1 ? multiply_bytes<height.value, 1, Width> : multiply_bytes<height.value, streams_for(height.value), Width>;
    multiply(a, run, codes_at(a, run.panel, run.begin * kInputSpan));
  });
}

void tile_of_spread_bytes(const CodedArgs& a, const Tile& tile, float* scratch, char* spread) {
  for_runs<kTileRows>(a, tile, 2 * kWidenedSpans, 1, scratch, [&](auto height, long, const Run& run, long index) {
    const char* codes = codes_at(a, run.panel, run.begin * kInputSpan);
    for (long quad = 0; index == 0 && quad < (run.end - run.begin) * kInputSpan / 4; quad++) {
      const Bits words = read<Bits>(codes + quad * kQuadBytes<4>), both[2] = {words & 0x0f0f0f0f, words >> 4 & 0x0f0f0f0f};
      TL_UNROLL for (long v = 0; v < 2; v++) store((float*)(spread + quad * kQuadBytes<8>) + v * kLanes, (Vec)both[v]);
    }
    multiply_bytes<height.value, 1, 4, 8>(a, run, spread);
  });
}

void rounded_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  float* widened = scratch + kTilePanels * kBlockRows * kPanel;
  if (!in_pairs(a) && a.coding.bits == 4 && tile.rows > 2 * kTileRows) return tile_of_spread_bytes(a, tile, scratch, (char*)widened);
  if (!in_pairs(a)) return (a.coding.bits == 4 ? tile_of_bytes<4> : tile_of_bytes<8>)(a, tile, scratch);
  if (a.rows <= kFewCodedRows) {
    return with_decoding(a.coding, [&](auto width, auto decode) {
      for_runs<kFewCodedRows>(a, tile, kRunSpans, streams_for(tile.rows), scratch, [&](auto height, long panels, const Run& run, long) {
        if (panels == 1) multiply_decoding<height.value, 1, width.value>(a, run, decode);
        else multiply_decoding<height.value, streams_for(height.value), width.value>(a, run, decode);
      });
    });
  }
  for_runs<kTileRows>(a, tile, kWidenedSpans, 1, scratch, [&](auto height, long, const Run& run, long index) {
    if (index == 0) widen_pairs(a, run.panel, run.begin, run.end, (Pairs*)widened);
    multiply_widened<height.value>(a, run, (const Ints*)widened);
  });
}

}  // namespace
}  // namespace tokenloom
