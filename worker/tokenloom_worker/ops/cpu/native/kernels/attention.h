// Causal attention over the paged cache in floats, for prefill and decode alike.
//
// Layout. Keys are stored transposed, so a vector holds one element of consecutive tokens and a
// score needs no sum across lanes. The query heads of a group are rows of one tile, and share each
// load of keys and values.
//
// An 8-bit cache is widened as it is read. A token's steps go into its score and its weight; static steps into the
// queries and the result.
//
// Order. Spans and parts are those of attention_tile.h. A score is one chain over the head's elements. After each span a row
// rescales its segment's sums to the largest score so far, and adds the values that it may see, first to last. It never takes
// those of later tokens, not even with weight 0, since they may be NaN.
#pragma once

#include "attention_tile.h"
#include "dots.h"

namespace tokenloom {
namespace {

constexpr long kFewRows = kTileRows / 2;  // so few rows take four vectors at a time

// Two vectors of bfloat16 widen fastest as their even and their odd elements: one shift and one mask.
template <class T>
constexpr bool kDealt = false;
template <>
constexpr bool kDealt<BF16> = 2 * kLanes <= kKeyGroup;

// Vector `v` of those at `from`. `Again` reads the words for each, where no register is free to hold them.
template <bool Again, class T>
TL_INLINE Vec widened(const T* from, long v) {
  if constexpr (!kDealt<T>) return load(from + v * kLanes);
  if (Again) asm volatile("" : "+r"(from));
  const Bits words = read<Bits>(from + v / 2 * 2 * kLanes);
  return v % 2 ? (Vec)masked<0xffff0000>(words) : (Vec)(words << 16);
}

// A float32 copy of the span, made once for all the rows of a tall tile if widening is slow. Value rows are padded.
template <class T>
Span<float> widen_span(const Span<T>& from, long size, long padded, float* keys, float* values) {
  Span<float> span = {{}, {}, kKeyGroup, padded, from.count};
  for (long group = 0; group < kSpanGroups; group++, keys += size * kKeyGroup, values += kKeyGroup * padded) {
    span.keys[group] = keys;
    span.values[group] = values;
    for (long i = 0; i < size; i++)
      TL_UNROLL for (long j = 0; j < kKeyGroup; j += kLanes)
        store(keys + i * kKeyGroup + j, load(from.keys[group] + i * from.key_stride + j));
    for (long j = 0; j < lesser(kKeyGroup, from.count - group * kKeyGroup); j++)
      for (long i = 0; i < size; i += kLanes)
        store(values + j * padded + i, load_up_to(from.values[group] + j * from.value_stride + i, size - i));
  }
  return span;
}

// sum[r][v] += scalar(r) * vector(v). The shorter side stays in registers while the longer one passes by.
template <long R, long V, class Scalar, class Vector>
TL_INLINE void add_outer_product(Vec (&sum)[R][V], Scalar scalar, Vector vector) {
  if constexpr (R < V) {
    Vec held[R];
    TL_UNROLL for (long r = 0; r < R; r++) held[r] = splat(scalar(r));
    TL_UNROLL for (long v = 0; v < V; v++) {
      const Vec passing = vector(v);
      TL_UNROLL for (long r = 0; r < R; r++) accumulate(sum[r][v], held[r], passing);
    }
  } else {
    Vec held[V];
    TL_UNROLL for (long v = 0; v < V; v++) held[v] = vector(v);
    TL_UNROLL for (long r = 0; r < R; r++) {
      const Vec passing = splat(scalar(r));
      TL_UNROLL for (long v = 0; v < V; v++) accumulate(sum[r][v], passing, held[v]);
    }
  }
}

// What a group of `Fetcher` must advance while V vectors take kKeyGroup steps.
template <long V, class T>
constexpr long kPace = V * kLanes * kKeyGroup * sizeof(T) / (2 * kSpanGroups);

// scores[R, count] = queries[R, size] x keys, V vectors of keys at a time.
template <long R, long V, class T>
__attribute__((noinline)) void score_keys(const float* queries, long stride, long size, const Span<T>& span, Fetcher& next,
                                          long count, float* scores) {
  constexpr long kInGroup = kKeyGroup / kLanes < V ? kKeyGroup / kLanes : V, kGroups = V / kInGroup;
  const long key_stride = span.key_stride;
  for (long first = 0; first * kLanes < count; first += V) {
    const T* keys[kGroups];
    TL_UNROLL for (long g = 0; g < kGroups; g++) keys[g] = span.key_vector(first + g * kInGroup);
    Vec sum[R][V] = {};
    for (long i = 0, at = 0; i < size; i++, at += key_stride) {
      if (i % kKeyGroup == 0) next.fetch<kPace<V, T>>();
      add_outer_product(sum, [&](long r) { return queries[r * stride + i]; },
                        [&](long v) __attribute__((always_inline)) { return widened<R * V == 2 * kTileRows && R < V>(keys[v / kInGroup] + at, v % kInGroup); });
    }
    TL_UNROLL for (long r = 0; r < R; r++) {
      TL_UNROLL for (long v = 0; v < V; v += 2) {
        float* to = scores + r * kSpan + (first + v) * kLanes;
        if constexpr (kDealt<T>) store_interleaved(to, sum[r][v], sum[r][v + 1]);
        else store(to, sum[r][v]), store(to + kLanes, sum[r][v + 1]);
      }
    }
  }
}

// Some rows' sums = sums * rescale + weights[rows, begin:end] x values[begin:end]. The sums are dealt if the values are.
struct Mixing {
  const float *weights, *rescale;
  long begin, end;
  float* sums;
  long stride, width;
};

// Takes V vectors of columns at a time, while there are so many.
template <long R, long V, class T>
__attribute__((noinline)) void add_values(const Mixing job, const Span<T>& span, Fetcher& next, long column = 0) {
  const long value_stride = span.value_stride;
  for (; column + V * kLanes <= job.width; column += V * kLanes) {
    Vec sum[R][V];
    TL_UNROLL for (long r = 0; r < R; r++)
      TL_UNROLL for (long v = 0; v < V; v++) sum[r][v] = load(job.sums + r * job.stride + column + v * kLanes) * job.rescale[r];
    for (unsigned long j = job.begin; j < (unsigned long)job.end;) {
      const T* values = span.values[j / kKeyGroup] + j % kKeyGroup * value_stride + column;
      next.fetch<kPace<V, T>>();
      const float* weights = job.weights + j;
      j = lesser(j / kKeyGroup * kKeyGroup + kKeyGroup, job.end);
      TL_UNROLL_TWICE for (; weights != job.weights + j; weights++, values += value_stride) {
        add_outer_product(sum, [&](long r) { return weights[r * kSpan]; }, [&](long v) __attribute__((always_inline)) { return widened<R * V == 2 * kTileRows && R < V>(values, v); });
      }
    }
    TL_UNROLL for (long r = 0; r < R; r++)
      TL_UNROLL for (long v = 0; v < V; v++) store(job.sums + r * job.stride + column + v * kLanes, sum[r][v]);
  }
  if constexpr (V > 1 + kDealt<T>)
    if (column < job.width) add_values<R, 1 + kDealt<T>>(job, span, next, column);
}

// Turns some rows' scores into weights, and gives the factors for their earlier sums. Each step is a loop of its own,
// so that the rows' long chains overlap.
__attribute__((noinline)) void weigh(const AttentionArgs& a, Attending& state, long row, long rows, long first_key,
                                     const float* const* steps, float* scores, float* rescale) {
  const bool adjusted = steps[0] || a.cap || a.slopes;
  for (long r = 0; r < rows; r++) {
    float *own = scores + r * kSpan, &peak = state.peaks[row + r];
    const long visible = state.key_counts[row + r] - first_key;
    if (adjusted || visible < kSpan || visible > a.window)
      adjust_scores(a, steps, own, visible, state.own_counts[row + r] - first_key, state.slopes[row + r]);
    Vec best = splat(peak);
    TL_UNROLL for (long v = 0; v < kSpanVectors; v++) best = larger(load(own + v * kLanes), best);
    const float before = peak;
    rescale[r] = before - (peak = max_of(best));
  }
  for (long r = 0; r < rows; r++) {
    float* own = scores + r * kSpan;
    const Vec peak = splat(state.peaks[row + r]), factor = rescale[r] == 0 ? splat(1) : exp2_negative(splat(rescale[r]));
    Vec total = state.totals[row + r] * factor;
    TL_UNROLL for (long v = 0; v < kSpanVectors; v++) {
      const Vec weight = exp2_negative(load(own + v * kLanes) - peak);
      store(own + v * kLanes, weight);
      total += weight;
    }
    state.totals[row + r] = total, rescale[r] = factor[0];
    for (long key = 0; steps[0] && key < kSpan; key += kLanes)
      store(own + key, load(own + key) * load(steps[key / kKeyGroup] + key % kKeyGroup + a.cache.block_size));
  }
}

// All rows against one span. `steps` are those of the span as it is stored.
template <class T>
void attend(const AttentionArgs& a, Attending& state, long first_key, const Span<T>& span, Fetcher& next, const float* const* steps) {
  alignas(64) float scores[kTileRows * kSpan];
  float rescale[kTileRows];
  const long stride = state.stride, width = round_up(state.size, kLanes);
  for_row_tiles(state.rows, [&](auto height, long row, long) {
    constexpr long R = height.value, V = R <= kFewRows ? 4 : 2;
    auto seen_by = [&](long r) { return greater(0, lesser(state.key_counts[row + r] - first_key, kSpan)); };
    if (seen_by(R - 1) == 0) return;
    score_keys<R, V>(state.queries + row * stride, stride, state.size, span, next, seen_by(R - 1), scores);
    weigh(a, state, row, R, first_key, steps, scores, rescale);
    // The rows go together as far as the first of them sees, and then each by itself.
    const long common = seen_by(0);
    const float unchanged = 1.f;
    add_values<R, V>({scores, rescale, 0, common, state.parts + row * stride, stride, width}, span, next);
    for (long r = 1; common < kSpan && r < R; r++)
      if (seen_by(r) > common) add_values<1, 4>({scores + r * kSpan, &unchanged, common, seen_by(r), state.parts + (row + r) * stride, stride, width}, span, next);
  });
}

template <class T>
void attention_tile(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Attending state;
  begin_tile(a, tile, scratch, state);
  const long size = state.size, padded = round_up(size, kLanes);
  const bool direct = size % (kLanes << kDealt<T>) == 0 && (state.rows <= 2 * kTileRows || kDealt<T> || sizeof(T) == 4);
  walk_spans<T>(a, tile, following, state, kDealt<T> && direct, [&](long first_key, const Span<T>& stored, Fetcher& next) {
    if (direct) attend(a, state, first_key, stored, next, stored.steps);
    else attend(a, state, first_key, widen_span(stored, size, padded, state.spare, state.spare + kSpan * padded), next, stored.steps);
  });
}

// `following` is the tile that this thread is likely to take next.
void attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  with_cache_type(a.cache.dtype, [&](auto type) { attention_tile<decltype(type)>(a, tile, following, scratch); });
}

}  // namespace
}  // namespace tokenloom
