// Attention in 16-bit integers on AVX2, which multiplies them 1.6 times as fast as floats. Spans and parts are those of attention_tile.h.
//
// Layout. The cache has the layout of attention.h, with the steps of cache_words.h.
// A line is one element of 16 keys, or 16 elements of one value. A product takes two lines at once, interleaved. Queries and
// weights are held as [strips of 16, kTileRows, 16], so that a register tile reads one stream.
//
// Order. A query is rounded as a key is, to a length of kLongestKey, so a score is one exact sum. A value's step goes into
// its score, as a logarithm. A row's weights in a span are then rounded so that the largest is 2^kWeightBits, and their
// sums with the values are exact too. Each span's are added to the segment's, first to last. A key that a row does not see
// has weight 0, which leaves integers as they are, whatever its slot holds.
#pragma once

#include "attention_tile.h"
#include "cache_words.h"
#include "dots.h"

namespace tokenloom {
namespace {

constexpr long kStripLines = 16, kWeightBits = 13;
static_assert(kStripLines == kKeyGroup && kStripLines == 2 * kLanes && kTileRows <= kLanes && (kSpan << kWeightBits) * (long)kLargestValue < 1L << 31);

// Interleaving leaves the middle two quarters of a line swapped.
TL_INLINE void put_in_order(Ints (&both)[2]) {
  const Wide low = (Wide)both[0], high = (Wide)both[1];
  both[0] = (Ints)_mm256_permute2x128_si256(low, high, 0x20), both[1] = (Ints)_mm256_permute2x128_si256(low, high, 0x31);
}

// 16 floats in range, rounded to the nearest.
TL_INLINE void store_words(int16_t* to, Vec first, Vec second) {
  const Wide packed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  _mm256_storeu_si256((Wide*)to, _mm256_permute4x64_epi64(packed, 0xd8));
}

// Few rows read a span from the cache, and interleave its lines in registers.
struct StoredSpan {
  static constexpr bool kStored = true;
  const Span<int16_t>& span;

  struct Strip {
    const int16_t* line;
    long stride;
    TL_INLINE void next(Ints (&pairs)[2]) {
      const Wide first = read<Wide>(line), second = read<Wide>(line + stride);
      pairs[0] = (Ints)_mm256_unpacklo_epi16(first, second), pairs[1] = (Ints)_mm256_unpackhi_epi16(first, second);
      line += 2 * stride;
    }
  };
  // Of a group of keys, from an element of the head on.
  TL_INLINE Strip keys(long group, long element) const { return {span.keys[group] + element * span.key_stride, span.key_stride}; }
  TL_INLINE Strip values(long group, long element) const { return {span.values[group] + element, span.value_stride}; }
};

// More rows share a copy that is interleaved and in order.
struct PairedSpan {
  static constexpr bool kStored = false;
  Ints* lines;  // the keys as [groups, size], then the values as [size / kStripLines, groups, kStripLines]
  long size;

  struct Strip {
    Ints* line;
    TL_INLINE void next(Ints (&pairs)[2]) { pairs[0] = *line++, pairs[1] = *line++; }
  };
  TL_INLINE Strip keys(long group, long element) const { return {lines + group * size + element}; }
  TL_INLINE Strip values(long group, long element) const { return {lines + (size + element) * kSpanGroups + group * kStripLines}; }
};

__attribute__((noinline)) void pair_span(const StoredSpan from, const PairedSpan to) {
  auto copy = [](StoredSpan::Strip stored, PairedSpan::Strip paired) __attribute__((always_inline)) {
    TL_UNROLL for (long line = 0; line < kStripLines; line += 2) {
      Ints pairs[2];
      stored.next(pairs), put_in_order(pairs);
      paired.line[line] = pairs[0], paired.line[line + 1] = pairs[1];
    }
  };
  for (long group = 0; group * kKeyGroup < from.span.count; group++)
    for (long i = 0; i < to.size; i += kStripLines) copy(from.keys(group, i), to.keys(group, i)), copy(from.values(group, i), to.values(group, i));
}

// sums[R, 16] += words[R, 16] x strip[16, 16]
template <long R, class Strip>
TL_INLINE void add_strip(Ints (&sums)[R][2], const int16_t* words, Strip strip) {
  TL_UNROLL for (long line = 0; line < kStripLines; line += 2) {
    Ints pairs[2];
    strip.next(pairs);
    TL_UNROLL for (long r = 0; r < R; r++) PairDot::add(sums[r], pairs, splat_word(words + r * kStripLines + line));
  }
}

// The steps of a span's tokens. A value that was not finite spoils its key's, so the other two are finite in any slot.
struct alignas(64) SpanSteps {
  float keys[kSpan], value_logs[kSpan], value_inverses[kSpan];

  TL_INLINE SpanSteps(const Span<int16_t>& span, long block_size) {
    TL_UNROLL for (long key = 0; key < kSpan; key += kLanes) {
      const float* stored = span.steps[key / kKeyGroup] + key % kKeyGroup;
      const Vec value_step = load(stored + block_size);
      const Ints exponent = (Ints)((Bits)value_step >> 23 & 255) - 127;
      store(keys + key, load(stored) + value_step * 0.f);
      store(value_logs + key, floats(exponent));
      store(value_inverses + key, (Vec)(larger(127 - exponent, Ints{}) << 23));
    }
  }
};

// One register tile's rows against the first `count` keys of a span.
struct alignas(64) Weighing {
  float scores[kTileRows * kSpan];
  int16_t weights[kTileRows * kSpan];
  float kept[kLanes], added[kLanes];  // by row: the factors for its earlier sums, and for this span's
  long row, count;
};

template <long R, class Source>
__attribute__((noinline)) void score_words(const int16_t* queries, const float* query_steps, long size, const Source source, const SpanSteps& steps,
                                           Fetcher& next, Weighing& job) {
  for (long key = 0, count = job.count; key < count; key += kKeyGroup) {
    Ints sums[R][2] = {};
    if (!Source::kStored) next.fetch<64>();
    for (long i = 0; i < size; i += kStripLines) {
      if (Source::kStored) next.fetch<64>();
      add_strip(sums, queries + i * kTileRows, source.keys(key / kKeyGroup, i));
    }
    TL_UNROLL for (long r = 0; r < R; r++) {
      if (Source::kStored) put_in_order(sums[r]);
      const Vec step = splat(query_steps[r]);
      TL_UNROLL for (long v = 0; v < 2; v++)
        store(job.scores + r * kSpan + key + v * kLanes, floats(sums[r][v]) * (step * load(steps.keys + key + v * kLanes)));
    }
  }
}

// 2^(x + kWeightBits) for x <= 0, as `exp2_negative` but to 3 parts in a million.
TL_INLINE Vec weight_of(Vec x) {
  constexpr float kLargest = 1 << kWeightBits;
  const Vec rounder = splat(0x1.8p23f + 127), bounded = larger(splat(-127), x);
  const Vec shifted = bounded + rounder, r = bounded - (shifted - rounder);
  Vec p = madd(splat(kLargest * 9.58284e-3f), r, splat(kLargest * 5.590643e-2f));
  p = madd(p, r, splat(kLargest * 2.402410e-1f));
  p = madd(p, r, splat(kLargest * 6.931242e-1f));
  return madd(p, r, splat(kLargest)) * (Vec)((Bits)shifted << 23);
}

// Turns the scores into weights, and brings the rows' peaks and totals up to date. Each step is a loop of its own, so that
// the rows' long chains overlap.
__attribute__((noinline)) void weigh_words(const AttentionArgs& a, Attending& state, long rows, long first_key, const SpanSteps& steps, Weighing& job) {
  const float* const no_steps[1] = {};
  const long row = job.row;
  float peaks[kLanes] = {};
  for (long r = 0; r < rows; r++) {
    float* own = job.scores + r * kSpan;
    const long visible = state.key_counts[row + r] - first_key;
    if (a.cap || a.slopes || visible < kSpan || visible > a.window)
      adjust_scores(a, no_steps, own, visible, state.own_counts[row + r] - first_key, state.slopes[row + r]);
    Vec best[2] = {splat(kNoPeak), splat(kNoPeak)};
    TL_UNROLL for (long v = 0; v < kSpanVectors; v++) {
      const Vec score = load(own + v * kLanes) + load(steps.value_logs + v * kLanes);
      store(own + v * kLanes, score), best[v % 2] = larger(score, best[v % 2]);
    }
    peaks[r] = max_of(larger(best[0], best[1]));
  }
  Vec totals[kTileRows];
  for (long r = 0; r < rows; r++) {
    const float* own = job.scores + r * kSpan;
    const Vec peak = splat(peaks[r]);
    Vec total = {};
    TL_UNROLL for (long key = 0; key < kSpan; key += kStripLines) {
      const Vec first = weight_of(load(own + key) - peak), second = weight_of(load(own + key + kLanes) - peak);
      total = madd(second, load(steps.value_inverses + key + kLanes), madd(first, load(steps.value_inverses + key), total));
      store_words(job.weights + key * kTileRows + r * kStripLines, first, second);
    }
    totals[r] = total;
  }
  const Vec before = load(state.peaks + row), own = load(peaks) - (float)kWeightBits;  // a lane for each row
  const Vec after = lane_numbers() < (int32_t)rows ? larger(own, before) : before;
  store(state.peaks + row, after), store(job.kept, exp2_negative(before - after)), store(job.added, exp2_negative(own - after));
  for (long r = 0; r < rows; r++) state.totals[row + r] = madd(totals[r], splat(job.added[r]), state.totals[row + r] * job.kept[r]);
}

template <long R, class Source>
__attribute__((noinline)) void add_weighted_words(const Attending& state, const Source source, Fetcher& next, const Weighing& job) {
  const long size = state.size, stride = state.stride, count = job.count;
  float* parts = state.parts + job.row * stride;
  for (long i = 0; i < size; i += kStripLines) {
    Ints sums[R][2] = {};
    for (long key = 0; key < count; key += kKeyGroup) {
      if (Source::kStored) next.fetch<64>();
      add_strip(sums, job.weights + key * kTileRows, source.values(key / kKeyGroup, i));
    }
    TL_UNROLL for (long r = 0; r < R; r++) {
      if (Source::kStored) put_in_order(sums[r]);
      TL_UNROLL for (long v = 0; v < 2; v++) {
        float* at = parts + r * stride + i + v * kLanes;
        store(at, madd(floats(sums[r][v]), splat(job.added[r]), load(at) * job.kept[r]));
      }
    }
  }
}

void round_queries(const Attending& state, int16_t* words, float* steps) {
  for (long row = 0; row < state.rows; row++) steps[row] = key_step(state.queries + row * state.stride, state.size);
  for (long row = 0; row < state.rows; row++) {
    const float *query = state.queries + row * state.stride, inverse = inverse_of(steps[row]);
    int16_t* to = words + (row - row % kTileRows) * state.size + row % kTileRows * kStripLines;
    for (long i = 0; i < state.size; i += kStripLines) store_words(to + i * kTileRows, load(query + i) * inverse, load(query + i + kLanes) * inverse);
  }
}

void word_attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Attending state;
  begin_tile(a, tile, scratch, state);
  const long size = state.size, rows = state.rows;
  const PairedSpan paired = {(Ints*)state.spare, size};
  int16_t* queries = (int16_t*)state.spare + 2 * kSpan * size;
  float query_steps[kMaxAttentionRows];
  round_queries(state, queries, query_steps);

  walk_spans<int16_t>(a, tile, following, state, false, [&](long first_key, const Span<int16_t>& span, Fetcher& next) {
    const SpanSteps steps(span, a.cache.block_size);
    auto attend_to = [&](auto source) __attribute__((always_inline)) {
      Weighing job;
      for (job.row = 0; job.row < rows; job.row += kTileRows) {
        const long height = lesser(kTileRows, rows - job.row);
        job.count = lesser(state.key_counts[job.row + height - 1] - first_key, kSpan);
        if (job.count <= 0) continue;
        with_count<kTileRows>(height, [&](auto R) { score_words<R.value>(queries + job.row * size, query_steps + job.row, size, source, steps, next, job); });
        weigh_words(a, state, height, first_key, steps, job);
        with_count<kTileRows>(height, [&](auto R) { add_weighted_words<R.value>(state, source, next, job); });
      }
    };
    if (rows <= 2 * kTileRows) attend_to(StoredSpan{span});
    else pair_span({span}, paired), attend_to(paired);
  });
}

}  // namespace
}  // namespace tokenloom
