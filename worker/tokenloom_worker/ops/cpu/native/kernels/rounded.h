// Matrix multiplication in integers: activations rounded to 8, 14 or 16 bits, with the weights of coded.h or words.h.
//
// Layout. The rounded activations are [register tiles, spans, kTileRows] records, so that a register tile reads one
// stream. Their values are as dots.h wants them. After them, each row has a list of its outliers' columns, which ends in -1.
//
// Order. A run of inputs with one step is summed exactly: one span, kInputRun inputs, or with a step for the whole row,
// the spans up to the next multiple of kRunSpans. The runs, times their steps and any group's scale, make one chain of
// multiply-adds. The row's outliers follow in that chain, and then comes any scale for the whole output.
#pragma once

#include "bounded.h"
#include "pairs.h"

namespace tokenloom {
namespace {

constexpr long kRunSpans = 96, kSpansInRun = kInputRun / kInputSpan;
constexpr long kKeptBytes = 24 << 10;  // of decoded weights; they stay in L1 while the inputs pass by
constexpr long kLongPanel = 16 << 10;  // bytes

typedef RoundedSpan<int16_t> PairSpan;

TL_INLINE bool by_span(const CodedArgs& a) { return a.rounding.steps == Steps::span || a.rounding.steps == Steps::fine; }
TL_INLINE long run_spans(const CodedArgs& a) { return by_span(a) ? 1 : a.rounding.steps == Steps::run ? kSpansInRun : kRunSpans; }

template <class Record>
TL_INLINE Record* rounded(const CodedArgs& a, long span, long row) {
  const size_t spans = (size_t)(a.weight.depth + kInputSpan - 1) / kInputSpan, own = row;
  return (Record*)*a.workspace + (own / kTileRows * spans + span) * kTileRows + own % kTileRows;
}

TL_INLINE int32_t* outliers(const CodedArgs& a, long row) {
  return (int32_t*)rounded<PairSpan>(a, 0, round_up(a.rows, kTileRows)) + row * (a.weight.depth + 1);
}

// A span with zeros for its outliers, and past the row's end.
__attribute__((noinline)) const float* cleaned_span(const float* x, long count, float threshold, float* copy) {
  for (long i = 0; i < kInputSpan; i += kLanes) {
    const Vec values = i < count ? load_up_to(x + i, count - i) : Vec{};
    store(copy + i, threshold > 0 ? (magnitude(values) >= threshold ? Vec{} : values) : values);
  }
  return copy;
}

// A row of inputs as whole spans, with zeros past its end.
struct PaddedRow {
  const float* x;
  long whole_spans;
  float last[kInputSpan];

  TL_INLINE PaddedRow(const CodedArgs& a, long row) : x(a.x.data + row * a.x.stride), whole_spans(a.weight.depth / kInputSpan) {
    if (const long rest = a.weight.depth % kInputSpan) cleaned_span(x + whole_spans * kInputSpan, rest, 0, last);
  }
  TL_INLINE const float* operator()(long span) const { return span < whole_spans ? x + span * kInputSpan : last; }
};

// A span's largest magnitudes, by lane. As integers they keep their order, with infinity and NaN on top.
TL_INLINE Ints span_peaks(const float* x) {
  Ints best = (Ints)magnitude(load(x));
  TL_UNROLL for (long v = 1; v < kInputVectors; v++) best = larger((Ints)magnitude(load(x + v * kLanes)), best);
  return best;
}

template <class Dot>
void round_row_for(const CodedArgs& a, long row) {
  const Rounding rounding = a.rounding;
  const float* x = a.x.data + row * a.x.stride;
  const long depth = a.weight.depth, spans = ceil_div(depth, kInputSpan), plain = rounding.outliers ? 0 : depth / kInputSpan;
  const bool spanned = by_span(a), fine = rounding.steps == Steps::fine;
  const float limit = fine ? kLargestFine : largest(I8{}), unit = a.coding.levels == Levels::codebook ? kCodebookUnit : 1;
  const int middle = fine ? 0 : (1 << (a.coding.bits - 1)) - Dot::kBias;
  auto* records = rounded<RoundedSpan<typename Dot::Input>>(a, 0, row);
  float copy[kInputSpan];
  auto inputs = [&](long span) __attribute__((always_inline)) {
    return span < plain ? x + span * kInputSpan : cleaned_span(x + span * kInputSpan, depth - span * kInputSpan, rounding.outliers, copy);
  };
  // Infinity and NaN both give a step of NaN.
  auto step_of = [&](long begin, long end) __attribute__((always_inline)) {
    Ints best = {};
    for (long span = begin; span < end; span++) best = larger(span_peaks(inputs(span)), best);
    const int32_t bits = max_of(best);
    return read<float>(&bits) / limit + read<float>(&bits) * 0;
  };
  float step = spanned ? 0 : step_of(0, spans);
  if (rounding.steps == Steps::fixed) step = step * 0 + rounding.step;
  // All steps first: one waits for a long chain of instructions, and these loops are short enough to overlap them.
  for (long span = 0; span < spans; span++) records[span * kTileRows].step = spanned ? step_of(span, span + 1) : step;

  for (long span = 0; span < spans; span++) {
    auto& record = records[span * kTileRows];
    const float *own = inputs(span), inverse = inverse_of(record.step);
    Ints values[kInputVectors], total = {};
    TL_UNROLL for (long v = 0; v < kInputVectors; v++) {
      Vec scaled = load(own + v * kLanes) * inverse;
      if (!spanned) scaled = clamp(scaled, limit);
      values[v] = (Ints)((Bits)(scaled + kToInteger) << 16) >> 16;
      total += values[v];
    }
    store_inputs(record.values, values);
    record.step *= unit;
    record.total = sum_of(total);
    record.opening = Dot::opening(-middle * record.total);
    if (!spanned && span % kRunSpans) records[(span - span % kRunSpans) * kTileRows].opening += record.opening;
  }
  if (!rounding.outliers) return;
  int32_t* listed = outliers(a, row);
  for (long k = 0; k < depth; k++)
    if (fabsf(x[k]) >= rounding.outliers) *listed++ = k;
  *listed = -1;
}

// A run's step is the least that keeps it within kLargestWord and kLongestRun. The second bounds every sum of products with it.
// Each pass takes all runs, so that one need not wait for the divisions of the one before.
void round_runs(const CodedArgs& a, long row) {
  const long spans = ceil_div(a.weight.depth, kInputSpan), middle = a.coding.bits == 8 ? 128 : 0;
  PairSpan* records = rounded<PairSpan>(a, 0, row);
  const PaddedRow inputs(a, row);
  auto each_span = [&](long first, auto visit) __attribute__((always_inline)) {
    for (long span = first; span < lesser(first + kSpansInRun, spans); span++) visit(inputs(span), records[span * kTileRows]);
  };

  for (long first = 0; first < spans; first += kSpansInRun) {
    Ints best = {};
    each_span(first, [&](const float* own, PairSpan&) __attribute__((always_inline)) { best = larger(span_peaks(own), best); });
    const int32_t bits = max_of(best);
    records[first * kTileRows].step = read<float>(&bits);
  }
  for (long first = 0; first < spans; first += kSpansInRun) {
    const float peak = records[first * kTileRows].step, share = inverse_of(peak);  // of the peak, so that no square overflows
    Vec squares[kInputVectors] = {};
    each_span(first, [&](const float* own, PairSpan&) __attribute__((always_inline)) {
      TL_UNROLL for (long v = 0; v < kInputVectors; v++) squares[v] = madd(load(own + v * kLanes) * share, load(own + v * kLanes) * share, squares[v]);
    });
    TL_UNROLL for (long v = 1; v < kInputVectors; v++) squares[0] += squares[v];
    const float by_length = sqrtf(sum_of(squares[0])) / kLongestRun;
    records[first * kTileRows].step = peak * (by_length > 1 / kLargestWord ? by_length : 1 / kLargestWord) + peak * 0;
  }
  for (long first = 0; first < spans; first += kSpansInRun) {
    PairSpan& opener = records[first * kTileRows];
    const float inverse = inverse_of(opener.step);
    Ints total = {};
    Bits pair_products = {};
    each_span(first, [&](const float* own, PairSpan& record) __attribute__((always_inline)) {
      Ints values[kInputVectors];
      TL_UNROLL for (long v = 0; v < kInputVectors; v++) total += values[v] = (Ints)((Bits)(load(own + v * kLanes) * inverse + kToInteger) << 16) >> 16;
      store_inputs(record.values, values);
#if defined(TL_AVX2)  // for winograd.h
      TL_UNROLL for (long i = 0; i < kInputSpan; i += 2 * kLanes) {
        const Twos quads = read<Twos>(record.values + i);
        pair_products += (Bits)_mm256_madd_epi16((Wide)quads, (Wide)(quads >> 32));
      }
#endif
    });
    opener.opening = -middle * sum_of(total), opener.total = sum_of((Ints)pair_products);
  }
}

void round_bounded(const CodedArgs& a, long row) {
  const long spans = ceil_div(a.weight.depth, kInputSpan);
  auto* records = rounded<RoundedSpan<int8_t>>(a, 0, row);
  const PaddedRow inputs(a, row);
  for (long span = 0; span < spans; span++) records[span * kTileRows].step = bounded_step(inputs(span));
  for (long span = 0; span < spans; span++) {
    auto& record = records[span * kTileRows];
    const float *own = inputs(span), inverse = inverse_of(record.step);
    Ints values[kInputVectors], totals = {};
    TL_UNROLL for (long v = 0; v < kInputVectors; v++) totals += values[v] = (Ints)((Bits)(load(own + v * kLanes) * inverse + kToInteger) << 16) >> 16;
    store_inputs(record.values, values);
    record.opening = bounded_opening(totals);
  }
}

void round_row(const CodedArgs& a, long row) {
  if (a.rounding.steps == Steps::run) return round_runs(a, row);
  if (a.rounding.steps == Steps::bounded) return round_bounded(a, row);
  (a.rounding.steps == Steps::fine ? round_row_for<PairDot> : a.coding.bits == 4 ? round_row_for<Dot4> : round_row_for<Dot8>)(a, row);
}

// One register tile's work: spans `begin` to `end` of some rows and one panel of each stream, to be added to `sums`.
struct Run {
  long panel, apart, row, begin, end;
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
      if (Grouped && c.groups > 1) both_scales(c, job.panel + p * job.apart, group, scales);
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

// The first register tile of several keeps the weights that it decodes, and the others take them as they are.
enum class Weights { decode, keep, kept };

template <long R, long P, class Dot, bool BySpan, Weights From>
__attribute__((noinline)) void multiply_codes(const CodedArgs& a, Run job, Ints* kept) {
  typedef RoundedSpan<typename Dot::Input> Record;
  constexpr long kParts = sizeof(typename Dot::Input), kBytes = kQuadBytes<Dot::kWidth>;
  const Coding& c = a.coding;
  const long stride = job.apart * a.weight.panel_bytes, run = BySpan ? 1 : run_spans(a);
  const bool zeros = c.zeros && a.rounding.steps != Steps::fine, grouped = c.groups > 1;
  const char *codes = codes_at(a, job.panel, job.begin * kInputSpan), *ahead = job.ahead;
  const Record* x = rounded<Record>(a, job.begin, job.row);
  Dots<R, P>::start(job);

  Group group(c, job.begin);
  for (long span = job.begin; span < job.end; span += run, group.advance()) {
    const Record *first = x, *end = x + lesser(run, job.end - span) * kTileRows;
    Dots<R, P> dots;
    TL_UNROLL for (long r = 0; r < R; r++) dots.each([&](long p, long v) { dots.of[r][p][v] = splat_word(&x[r].opening); });
    do {
      TL_UNROLL for (long quad = 0; quad < kInputSpan / 4; quad++, codes += kBytes, ahead += job.ahead_step) {
        TL_UNROLL for (long p = 0; p < P; p++) {
          if (From != Weights::decode) __builtin_prefetch(ahead, 0, 2);
          else if (quad * kBytes % 64 == 0) TL_UNROLL for (long line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + p * stride + line, 0, 2);
          TL_UNROLL for (long part = 0; part < kParts; part++) {
            if (R > 2) asm volatile("" : "+r"(codes));  // or GCC holds the words for the next part
            Ints levels[2];
            TL_UNROLL for (long v = 0; v < 2; v++) {
              if (From == Weights::kept) levels[v] = *kept++;
              else levels[v] = Dot::decode(read<Bits>(codes + p * stride + (Dot::kWidth == 16 ? 2 * part + v : Dot::kWidth == 8 ? v : 0) * sizeof(Bits)), v, part);
              if (From == Weights::keep) *kept++ = levels[v];
            }
            TL_UNROLL for (long r = 0; r < R; r++) Dot::add(dots.of[r][p], levels, splat_word(x[r].values + 4 * quad + 2 * part));
          }
        }
      }
      x += kTileRows;
    } while (!BySpan && x != end);
    auto settled = [](Ints dot, const Record&, long, long) __attribute__((always_inline)) { return Dot::settle(dot); };
    if (BySpan && zeros) {
      dots.template add_to<true>(job, c, group.index, first, [&](Ints dot, const Record& own, long p, long v) __attribute__((always_inline)) {
        return Dot::settle(dot) + small_product((1 << (Dot::kWidth - 1)) - zeros_at(c, job.panel + p * job.apart, group.index, v), splat_word(&own.total));
      });
    } else if (!BySpan || (Dot::kWidth == 8 && !grouped)) {
      dots.template add_to<false>(job, c, group.index, first, settled);
    } else {
      dots.template add_to<true>(job, c, group.index, first, settled);
    }
  }
}

// With fine steps, few rows widen the weights in registers.
template <long R, long P, long Width, class Decode>
__attribute__((noinline)) void multiply_decoding(const CodedArgs& a, Run job, Decode decode) {
  const Coding c = a.coding;
  const long stride = job.apart * a.weight.panel_bytes;
  const char* codes = codes_at(a, job.panel, job.begin * kInputSpan);
  const PairSpan* x = rounded<PairSpan>(a, job.begin, job.row);
  Run own = job;
  Dots<R, P>::start(job);

  Group group(c, job.begin);
  for (long span = job.begin; span < job.end; span++, x += kTileRows, group.advance()) {
    _Pragma("GCC unroll 1") for (long p = 0; p < P; p++) {
      Dots<R, 1> dots = {};
      own.panel = job.panel + p * job.apart, own.sums = dots.at(job.sums, 0, p, 0);
      decode.enter(c, own.panel, group.index);
      TL_UNROLL for (long line = 0; line < kInputSpan / 4 * kQuadBytes<Width>; line += 64) __builtin_prefetch(job.ahead + p * stride + line, 0, 2);
      TL_UNROLL for (long i = 0; i < kInputSpan; i += 4) {
        const Pairs levels = decode(codes + p * stride + i / 4 * kQuadBytes<Width>);
        TL_UNROLL for (long pair = 0; pair < 2; pair++)
          TL_UNROLL for (long r = 0; r < R; r++) PairDot::add(dots.of[r][0], levels.of[pair], splat_word(x[r].values + i + 2 * pair));
      }
      dots.add_to(own, c, group.index, x);
    }
    codes += kInputSpan / 4 * kQuadBytes<Width>, job.ahead += kInputSpan / 4 * kQuadBytes<Width>;
  }
}

void add_outliers(const CodedArgs& a, long panel, long row, float* sums) {
  for (const int32_t* k = outliers(a, row); *k >= 0; k++) {
    TL_UNROLL for (long v = 0; v < 2; v++) {
      const Bits words = read<Bits>(codes_at(a, panel, *k - *k % 4) + v * sizeof(Bits));
      const Vec levels = floats((Ints)(words >> (*k % 4 * 8) & 255) - 128);
      store(sums + v * kLanes, madd(levels, splat(a.x.data[row * a.x.stride + *k]), load(sums + v * kLanes)));
    }
  }
}

void finish_rounded(const CodedArgs& a, long panel, const Tile& tile, float* sums) {
  for (long r = 0; a.rounding.outliers && r < tile.rows; r++) add_outliers(a, panel, tile.first_row + r, sums + r * kPanel);
  if (a.coding.groups == 1) scale_sums(a.coding, panel, tile.rows, sums);
  finish_panel(a, panel, tile.first_row, tile.rows, sums);
}

// Calls multiply(height, panels, run) for each register tile of up to `Tallest` rows, `block` spans at a time.
template <long Tallest, class Multiply>
TL_INLINE void for_runs(const CodedArgs& a, const Tile& tile, long block, float* scratch, Multiply multiply) {
  const long spans = ceil_div(a.weight.depth, kInputSpan), quad_bytes = kPanel * a.coding.bits / 2;
  const long tall_step = ceil_div(quad_bytes * Tallest, tile.rows), low_step = ceil_div(quad_bytes * (tile.rows % Tallest), tile.rows);
  // What one register tile reads is a stream, unless it is a single short panel. Otherwise the next panel is fetched.
  const bool streaming = tile.rows <= Tallest && (tile.streams > 1 || a.weight.panel_bytes >= kLongPanel);
  for (long begin = 0; begin < spans; begin += block) {
    const long end = lesser(begin + block, spans);
    for (long panel = tile.first_panel; panel < tile.end_panel; panel++) {
      float* sums = tile.sums(scratch, panel);
      const bool last = panel + 1 == tile.end_panel;
      const char* ahead = streaming             ? codes_at(a, panel, begin * kInputSpan) + kStreamAhead / tile.streams
                          : last && end < spans ? codes_at(a, tile.first_panel, end * kInputSpan)
                                                : codes_at(a, panel + 1, last ? 0 : begin * kInputSpan);
      for (long row = 0; row < tile.rows; row += Tallest) {
        // A register tile takes as long as it is tall, and fetches that share.
        const long rows = lesser(Tallest, tile.rows - row), ahead_step = rows == Tallest ? tall_step : low_step;
        with_count<Tallest>(rows, [&](auto height) {
          if (end == spans) fetch_outputs(a, panel, tile.first_row + row, height.value);
          multiply(height, tile.streams, Run{panel, tile.apart, tile.first_row + row, begin, end, sums + row * kPanel, ahead, ahead_step});
        });
        ahead += ahead_step * (end - begin) * kInputSpan / 4;
      }
      for (long p = 0; end == spans && p < tile.streams; p++) finish_rounded(a, panel + p * tile.apart, tile, sums + p * kBlockRows * kPanel);
    }
  }
}

// How many spans of a panel all rows take before the next ones. A run cannot be cut.
template <class Dot>
long kept_spans(const CodedArgs& a) {
  const long spans = ceil_div(a.weight.depth, kInputSpan), run = run_spans(a), runs = ceil_div(spans, run);
  const long most = greater(1, kKeptBytes / (run * kInputSpan * kPanel * sizeof(typename Dot::Input)));
  return run * ceil_div(runs, ceil_div(runs, most));
}

template <class Dot, bool BySpan>
void tile_of_codes(const CodedArgs& a, const Tile& tile, float* scratch, Ints* kept) {
  constexpr bool kCostly = Dot::kWidth < 8 * sizeof(typename Dot::Input);  // to decode
  const bool blocked = (kCostly || Dot::kWidth == 16) && tile.rows > kTileRows;
  for_runs<kTileRows>(a, tile, blocked ? kept_spans<Dot>(a) : tile.rows > kTileRows ? kRunSpans : a.weight.depth, scratch, [&](auto height, long panels, const Run& run) {
    constexpr long R = height.value;
    if constexpr (kCostly) {
      if (blocked && run.row == tile.first_row) return multiply_codes<kTileRows, 1, Dot, BySpan, Weights::keep>(a, run, kept);
      if (blocked) return multiply_codes<R, 1, Dot, BySpan, Weights::kept>(a, run, kept);
    }
    (panels == 1 ? multiply_codes<R, 1, Dot, BySpan, Weights::decode> : multiply_codes<R, streams_for(R), Dot, BySpan, Weights::decode>)(a, run, kept);
  });
}

void rounded_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  Ints* kept = (Ints*)(scratch + kTilePanels * kBlockRows * kPanel);
  if (a.rounding.steps == Steps::run) return (a.coding.bits == 16 ? tile_of_codes<WordDot, false> : tile_of_codes<PairDot, false>)(a, tile, scratch, kept);
  if (a.rounding.steps == Steps::bounded) return tile_of_codes<ByteDot<8>, true>(a, tile, scratch, kept);
  if (!by_span(a)) return tile_of_codes<Dot8, false>(a, tile, scratch, kept);
  if (a.rounding.steps == Steps::span) return (a.coding.bits == 4 ? tile_of_codes<Dot4, true> : tile_of_codes<Dot8, true>)(a, tile, scratch, kept);
  if (tile.rows <= kFewCodedRows) {
    return with_decoding(a.coding, [&](auto width, auto decode) {
      for_runs<kFewCodedRows>(a, tile, kRunSpans, scratch, [&](auto height, long panels, const Run& run) {
        if (panels == 1) multiply_decoding<height.value, 1, width.value>(a, run, decode);
        else multiply_decoding<height.value, streams_for(height.value), width.value>(a, run, decode);
      });
    });
  }
  for_runs<kTileRows>(a, tile, kept_spans<PairDot>(a), scratch, [&](auto height, long, const Run& run) {
    if (run.row == tile.first_row) widen_pairs(a, run.panel, run.begin, run.end, (Pairs*)kept);
    multiply_codes<height.value, 1, PairDot, true, Weights::kept>(a, run, kept);
  });
}

}  // namespace
}  // namespace tokenloom
