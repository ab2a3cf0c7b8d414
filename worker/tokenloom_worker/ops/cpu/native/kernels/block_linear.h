// Matrix multiplication in integers for the weights of block_codes.h, with activations rounded to 8 bits by span.
//
// Layout. The rounded activations are [register tiles, strips, kTileRows] records. Their values are as dots.h wants them.
//
// Order. A group's products are summed exactly. Group by group, one chain of multiply-adds takes that sum times step and
// scale and then, if there are mins, the sum of the group's inputs times its min.
//
// Without VNNI, x86 keeps a sum as two 16-bit halves. Each can take 16 products with levels within 16 of zero, or 8 with
// levels within 32. So wider codes have their middle taken off, and a large table's levels meet 16-bit inputs.
#pragma once

#include "rounded.h"

namespace tokenloom {
namespace {

constexpr long kFewBlockRows = 3;                                // so many decode the weights in registers
constexpr long kKeptSpans = (16 << 10) / (kInputSpan * kPanel);  // unpacked, they stay in L1 with their factors

template <bool Large>
struct DotFor { typedef Dot4 Type; };
template <>
struct DotFor<true> { typedef Dot8 Type; };

template <class Dot>
TL_INLINE RoundedStrip<typename Dot::Input>* rounded_strips(const CodedArgs& a, long span, long row) {
  const size_t spans = (size_t)(a.weight.depth + kInputSpan - 1) / kInputSpan, own = row;
  return (RoundedStrip<typename Dot::Input>*)*a.workspace + (own / kTileRows * spans + span) * 2 * kTileRows + own % kTileRows;
}

// What takes `middle` off each level in a sum with these inputs, and their total.
template <class Dot>
TL_INLINE int32_t open_group(Ints inputs, int middle, int32_t& total) {
#if defined(TL_WIDE) && !defined(TL_VNNI)
  if constexpr (sizeof(typename Dot::Input) == 1) {  // the low half has a word's first two inputs
    const int32_t both = sum_of((lane_numbers() & 2) == 0 ? inputs : (Ints)((Bits)inputs << 16));
    const int32_t low = (int16_t)both, high = (both - low) >> 16;
    total = low + high;
    return (uint16_t)(-middle * low) | (uint32_t)(-middle * high) << 16;
  }
#endif
  total = sum_of(inputs);
  return (Dot::kBias - middle) * total;
}

template <class Dot>
void round_blocks_for(const CodedArgs& a, long row) {
  const Coding& c = a.coding;
  const long spans = ceil_div(a.weight.depth, kInputSpan);
  auto* records = rounded_strips<Dot>(a, 0, row);
  const PaddedRow inputs(a, row);
  for (long span = 0; span < spans; span++) {  // as in rounded.h
    const int32_t bits = max_of(span_peaks(inputs(span)));
    records[2 * span * kTileRows].step = read<float>(&bits) / largest(I8{}) + read<float>(&bits) * 0;
  }
  for (long span = 0; span < spans; span++, records += 2 * kTileRows) {
    const float *own = inputs(span), step = records->step, inverse = inverse_of(step);
    Ints values[kInputVectors], by_strip[2] = {};
    TL_UNROLL for (long v = 0; v < kInputVectors; v++) {
      values[v] = (Ints)((Bits)(load(own + v * kLanes) * inverse + kToInteger) << 16) >> 16;
      by_strip[2 * v / kInputVectors] += values[v];
    }
    typename Dot::Input narrowed[kInputSpan];
    store_inputs(narrowed, values);
    TL_UNROLL for (long strip = 0; strip < 2; strip++) memcpy(records[strip * kTileRows].values, narrowed + strip * kInputStrip, sizeof records->values);
    auto open = [&](auto& record, Ints sums) __attribute__((always_inline)) {
      int32_t total;
      record.opening = open_group<Dot>(sums, c.blocks.middle, total);
      record.step = step * c.blocks.unit, record.negated_total = -total * step;
    };
    if (c.group == kInputStrip) open(records[0], by_strip[0]), open(records[kTileRows], by_strip[1]);
    else open(records[0], by_strip[0] + by_strip[1]);
  }
}

void round_blocks(const CodedArgs& a, long row) { (a.coding.blocks.middle == 128 ? round_blocks_for<Dot8> : round_blocks_for<Dot4>)(a, row); }

// The exact sums of one group, for R rows of a panel. `x` is the rows' records of a strip.
template <long R, class Dot>
struct GroupDots {
  typedef RoundedStrip<typename Dot::Input> Record;
  Ints of[R][2];

  TL_INLINE GroupDots(const Record* x) { TL_UNROLL for (long r = 0; r < R; r++) of[r][0] = of[r][1] = splat_word(&x[r].opening); }

  TL_INLINE void add(const Record* x, long quad, const Bits* bytes) {
    TL_UNROLL for (long part = 0; part < (long)sizeof(typename Dot::Input); part++) {
      if (R > kFewBlockRows && part) asm volatile("" : "+r"(bytes));  // or GCC holds the bytes for this part
      const Ints levels[2] = {Dot::kWidth == 4 ? (Ints)bytes[0] : Dot::decode(bytes[0], 0, part),
                              Dot::kWidth == 4 ? (Ints)bytes[1] : Dot::decode(bytes[1], 1, part)};
      TL_UNROLL for (long r = 0; r < R; r++) Dot::add(of[r], levels, splat_word(x[r].values + 4 * quad + 2 * part));
    }
  }

  // Hiding the pointers keeps GCC from holding values that it has no registers for.
  template <bool Mins>
  TL_INLINE void add_to(float* sums, const Record* x, const Factors* factors) const {
    TL_UNROLL for (long r = 0; r < R; r++) {
      if (R > kFewBlockRows) asm volatile("" : "+r"(factors), "+r"(x), "+r"(sums));
      const Vec step = splat(x[r].step);
      TL_UNROLL for (long v = 0; v < 2; v++) {
        float* at = sums + r * kPanel + v * kLanes;
        const Vec sum = madd(floats(Dot::settle(of[r][v])), step * factors->scale[v], load(at));
        store(at, Mins ? madd(splat(x[r].negated_total), factors->min[v], sum) : sum);
      }
    }
  }
};

// Few rows wait for memory, so they take a span of each stream in turn.
template <long R, class Stored>
__attribute__((noinline)) void stream_blocks(const CodedArgs& a, const Tile& tile, long panel, float* sums) {
  typedef typename DotFor<Stored::kLarge>::Type Dot;
  constexpr long kStrips = Stored::kGroup / kInputStrip;
  const Blocks b = a.coding.blocks;
  const long spans = ceil_div(a.weight.depth, kInputSpan), streams = tile.streams, stride = tile.apart * a.weight.panel_bytes;
  const long ahead = kStreamAhead / streams;
  const auto* x = rounded_strips<Dot>(a, 0, tile.first_row);
  const char* first = span_at(a, panel, 0);
  Supers supers[streams_for(1)];
  for (long p = 0; p < streams; p++) memset(sums + p * kBlockRows * kPanel, 0, R * kPanel * sizeof(float));

  for (long super = 0; super < b.supers; super++) {
    for (long p = 0; p < streams; p++) supers[p].read(b, panel + p * tile.apart, super);
    for (long left = lesser(b.super_spans, spans - super * b.super_spans); left--; first += Stored::kSpanBytes, x += 2 * kTileRows) {
      _Pragma("GCC unroll 1") for (long p = 0; p < streams; p++) {
        const char* span = first + p * stride;
        asm volatile("" : "+r"(x));  // or GCC makes a pointer to each word of inputs, and spills them
        TL_UNROLL for (long line = 0; line < Stored::kSpanBytes; line += 64) __builtin_prefetch(span + ahead + line, 0, 2);
        TL_UNROLL for (long group = 0; group < Stored::kGroups; group++) {
          const auto* own = x + group * kTileRows;
          GroupDots<R, Dot> dots(own);
          TL_UNROLL for (long strip = 0; strip < kStrips; strip++)
            Stored::each_quad(span + (group + strip) * Stored::kStripBytes, b.table,
                              [&](long quad, const Bits (&bytes)[2]) __attribute__((always_inline)) { dots.add(own + strip * kTileRows, quad, bytes); });
          const Factors factors = Stored::factors(span, group, supers[p], 1 << (Stored::kWidth - 1));
          dots.template add_to<Stored::kMins>(sums + p * kBlockRows * kPanel, own, &factors);
        }
      }
    }
  }
}

// One register tile's work: some rows times a piece of a panel that `unpack_blocks` has written.
struct BlockRun {
  const Bits* bytes;
  const Factors* factors;
  long row, begin, end;  // the last two are spans
  float* sums;
  const char* ahead;  // as in `Product`, with a step for each four inputs
  long ahead_step;
};

template <long R, class Dot, bool Mins>
__attribute__((noinline)) void multiply_unpacked(const CodedArgs& a, BlockRun job) {
  const auto *x = rounded_strips<Dot>(a, job.begin, job.row), *end = x + (job.end - job.begin) * 2 * kTileRows;
  const long records = a.coding.group / kInputStrip * kTileRows;
  if (job.begin == 0) TL_UNROLL for (long i = 0; i < 2 * R; i++) store(job.sums + i * kLanes, Vec{});
  while (x != end) {
    const auto* first = x;
    GroupDots<R, Dot> dots(x);
    do {
      TL_UNROLL for (long quad = 0; quad < 4; quad++, job.bytes += 2, job.ahead += job.ahead_step) {
        if (quad * kLanes % 16 == 0) __builtin_prefetch(job.ahead, 0, 2);  // about once for a line of codes
        dots.add(x, quad, job.bytes);
      }
      x += kTileRows;
    } while (x != first + records);
    dots.template add_to<Mins>(job.sums, first, job.factors++);
  }
}

// More rows share an unpacked piece of a panel, and fetch the next piece meanwhile.
template <class Dot, bool Mins>
void share_blocks(const CodedArgs& a, const Tile& tile, float* scratch) {
  const long first_panel = tile.first_panel, end_panel = tile.end_panel;
  Bits* bytes = (Bits*)(scratch + kTilePanels * kBlockRows * kPanel);
  Factors* factors = (Factors*)(bytes + kKeptSpans * 2 * kStripWords);
  const long spans = ceil_div(a.weight.depth, kInputSpan), piece = ceil_div(spans, ceil_div(spans, kKeptSpans));
  // A register tile takes as long as it is tall, and fetches that share.
  const long quad_bytes = a.coding.blocks.span_bytes / (kInputSpan / 4);
  const long tall_step = ceil_div(quad_bytes * kTileRows, tile.rows), low_step = ceil_div(quad_bytes * (tile.rows % kTileRows), tile.rows);
  for (long begin = 0; begin < spans; begin += piece) {
    const long end = lesser(begin + piece, spans);
    for (long panel = first_panel; panel < end_panel; panel++) {
      const char* ahead = panel + 1 < end_panel ? span_at(a, panel + 1, begin) : end < spans ? span_at(a, first_panel, end) : span_at(a, end_panel, 0);
      float* sums = scratch + (panel - first_panel) * kBlockRows * kPanel;
      unpack_blocks(a, panel, begin, end, a.coding.blocks.middle, bytes, factors);
      for (long row = 0; row < tile.rows; row += kTileRows) {
        const long rows = lesser(kTileRows, tile.rows - row), ahead_step = rows == kTileRows ? tall_step : low_step;
        const BlockRun job = {bytes, factors, tile.first_row + row, begin, end, sums + row * kPanel, ahead, ahead_step};
        if (end == spans) fetch_outputs(a, panel, job.row, rows);
        with_count<kTileRows>(rows, [&](auto height) { multiply_unpacked<height.value, Dot, Mins>(a, job); });
        ahead += ahead_step * (end - begin) * kInputSpan / 4;
      }
      if (end == spans) finish_panel(a, panel, tile.first_row, tile.rows, sums);
    }
  }
}

// Decoding takes its time, so AVX2 is best served by two streams.
long plan_blocks(LinearArgs& a, long rows, long threads) {
  return plan_streams(a, rows, threads, rows > kFewBlockRows ? 1 : greater(2, streams_for(2 * rows)));
}

void block_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  if (tile.rows > kFewBlockRows) {
    const auto share = a.coding.blocks.mins ? share_blocks<Dot4, true> : a.coding.blocks.middle == 128 ? share_blocks<Dot8, false> : share_blocks<Dot4, false>;
    return share(a, tile, scratch);
  }
  void (*stream)(const CodedArgs&, const Tile&, long, float*) = nullptr;
  with_format(a.coding, [&]<class Stored>(Stored) { with_count<kFewBlockRows>(tile.rows, [&](auto height) { stream = stream_blocks<height.value, Stored>; }); });
  for (long panel = tile.first_panel; panel < tile.end_panel; panel++) {
    stream(a, tile, panel, scratch);
    for (long p = 0; p < tile.streams; p++) finish_panel(a, panel + p * tile.apart, tile.first_row, tile.rows, scratch + p * kBlockRows * kPanel);
  }
}

}  // namespace
}  // namespace tokenloom
