// Causal attention over the paged cache, for prefill and decode alike.
//
// Layout. Keys are stored transposed, so a vector holds one element of consecutive tokens and a
// score needs no sum across lanes. The query heads of a group are rows of one tile, and share each
// load of keys and values.
//
// An 8-bit cache is widened as it is read. A token's steps go into its score and its weight; static steps into the
// queries and the result.
//
// Order. Keys are taken in spans of kSpan at absolute positions. A score is one chain over the
// head's elements. After each span a row rescales its running sums to the largest score so far, and
// adds the values that it may see, first to last. Later tokens in the tile, and slots past its last
// token, may hold anything, NaN too: a row's scores for them are replaced, and it never takes their
// values, not even with weight 0. Keys before a row's window get weight 0, which leaves its sums as they are.
#pragma once

#include "bytes.h"
#include "functions.h"

namespace tokenloom {
namespace {

constexpr long kSpan = 64;
constexpr long kSpanVectors = kSpan / kLanes, kSpanGroups = kSpan / kKeyGroup;
constexpr long kFewRows = kTileRows / 2;  // so few rows take four vectors at a time, straight from the cache

// Where one span's keys and values are, in groups of kKeyGroup tokens.
template <class T>
struct Span {
  const T *keys[kSpanGroups], *values[kSpanGroups];
  long key_stride, value_stride, count;
  const float* steps[kSpanGroups] = {};  // the keys'; the values' are a block further

  const T* key_vector(long vector) const { return keys[vector * kLanes / kKeyGroup] + vector * kLanes % kKeyGroup; }
};

template <class T>
Span<T> locate_span(const Cache& cache, const AttentionTile& tile, long first_key, long count) {
  Span<T> span = {{}, {}, cache.block_size, cache.head_size, count};
  for (long group = 0; group < kSpanGroups; group++) {
    // Groups past the end repeat the last one, so that a register tile always has something to read.
    const long key = first_key + lesser(group, (count - 1) / kKeyGroup) * kKeyGroup, offset = key % cache.block_size;
    const long slots = (tile.blocks[key / cache.block_size] * cache.heads + tile.kv_head) * cache.block_size, page = slots * cache.head_size;
    if (sizeof(T) == 1 && cache.token_steps) {
      span.steps[group] = cache.token_steps + 2 * slots + offset;
      __builtin_prefetch(span.steps[group]);
      __builtin_prefetch(span.steps[group] + cache.block_size);
    }
    span.keys[group] = (const T*)cache.keys + page + offset;
    span.values[group] = (const T*)cache.values + page + offset * cache.head_size;
  }
  return span;
}

// A float32 copy of the span, made once for all the rows of a tall tile. Value rows are padded.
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

// scores[R, kSpan] = queries[R, size] x keys, V vectors of keys at a time. `next` is the span to fetch meanwhile.
template <long R, long V, class T>
__attribute__((noinline)) void score_keys(const float* queries, long stride, long size, const Span<T>& span,
                                          const Span<T>* next, float* scores) {
  for (long first = 0; first * kLanes < span.count; first += V) {
    const T* keys[V];
    TL_UNROLL for (long v = 0; v < V; v++) keys[v] = span.key_vector(first + v);
    Vec sum[R][V] = {};
    for (long i = 0, at = 0; i < size; i++, at += span.key_stride) {
      if constexpr (V > 2) {  // the span is still in the cache's memory, so its values and the next keys are cold
        TL_UNROLL for (long v = 0; v < V; v += kKeyGroup / kLanes) {
          const long group = (first + v) * kLanes / kKeyGroup;
          __builtin_prefetch(span.values[group] + i * kKeyGroup, 0, 2);
          __builtin_prefetch(next->keys[group] + at, 0, 2);
        }
      }
      add_outer_product(sum, [&](long r) { return queries[r * stride + i]; }, [&](long v) { return load(keys[v] + at); });
    }
    TL_UNROLL for (long r = 0; r < R; r++)
      TL_UNROLL for (long v = 0; v < V; v++) store(scores + r * kSpan + (first + v) * kLanes, sum[r][v]);
  }
}

// sums[R, V vectors] = sums * rescale + weights[R, begin:end] x values[begin:end, V vectors from `column`].
template <long R, long V, class T>
__attribute__((noinline)) void add_values(const float* weights, const float* rescale, const Span<T>& span, long begin,
                                          long end, long column, float* sums, long stride) {
  Vec sum[R][V];
  TL_UNROLL for (long r = 0; r < R; r++)
    TL_UNROLL for (long v = 0; v < V; v++) sum[r][v] = load(sums + r * stride + column + v * kLanes) * rescale[r];
  for (long j = begin; j < end;) {
    const T* values = span.values[j / kKeyGroup] + j % kKeyGroup * span.value_stride + column;
    for (const long group_end = lesser(round_up(j + 1, kKeyGroup), end); j < group_end; j++, values += span.value_stride)
      add_outer_product(sum, [&](long r) { return weights[r * kSpan + j]; }, [&](long v) { return load(values + v * kLanes); });
  }
  TL_UNROLL for (long r = 0; r < R; r++)
    TL_UNROLL for (long v = 0; v < V; v++) store(sums + r * stride + column + v * kLanes, sum[r][v]);
}

template <long R, long V, class T>
TL_INLINE void add_whole_values(const float* weights, const float* rescale, const Span<T>& span, long begin, long end,
                                float* sums, long width) {
  long column = 0;
  for (; column + V * kLanes <= width; column += V * kLanes) add_values<R, V>(weights, rescale, span, begin, end, column, sums, width);
  for (; column < width; column += kLanes) add_values<R, 1>(weights, rescale, span, begin, end, column, sums, width);
}

// Turns one row's scores into weights, and returns the factor for the row's earlier sums.
// `visible` counts the keys from the span's first to the row's own.
template <class T>
TL_INLINE float weigh(const AttentionArgs& a, const Span<T>& span, float* scores, long visible, float slope, float& peak, float* total) {
  const bool stepped = sizeof(T) == 1 && a.cache.token_steps;
  auto steps = [&](long v, long part) { return load(span.steps[v * kLanes / kKeyGroup] + v * kLanes % kKeyGroup + part * a.cache.block_size); };
  const long expired = visible - a.window;
  if (expired >= kSpan) {
    memset(scores, 0, kSpan * sizeof(float));
    return 1.f;
  }
  Vec scaled[kSpanVectors], best = splat(peak);
  TL_UNROLL for (long v = 0; v < kSpanVectors; v++) {
    const Ints keys = lane_numbers() + (int32_t)(v * kLanes);
    scaled[v] = load(scores + v * kLanes) * a.scale;
    if (stepped) scaled[v] *= steps(v, 0);
    if (a.cap) scaled[v] = (sigmoid(scaled[v] * (2 / a.cap)) * 2.f - 1.f) * a.cap;
    if (a.slopes) scaled[v] = madd(__builtin_convertvector(keys - (int32_t)(visible - 1), Vec), splat(slope), scaled[v]);
    if (expired > 0) scaled[v] = keys < (int32_t)expired ? splat(-INFINITY) : scaled[v];
    if (visible < kSpan) scaled[v] = keep_first(scaled[v], visible - v * kLanes, -INFINITY);
    best = larger(scaled[v], best);
  }
  const float new_peak = max_of(best);
  const Vec rescale = new_peak == peak ? splat(1.f) : exp_negative(splat(peak - new_peak));
  Vec sum = load(total) * rescale;
  TL_UNROLL for (long v = 0; v < kSpanVectors; v++) {
    const Vec weight = exp_negative(scaled[v] - new_peak);
    store(scores + v * kLanes, stepped ? weight * steps(v, 1) : weight);
    sum += weight;
  }
  store(total, sum);
  peak = new_peak;
  return rescale[0];
}

template <class T>
void attention_tile(const AttentionArgs& a, const AttentionTile& tile, float* scratch) {
  const long size = a.cache.head_size, padded = round_up(size, kLanes), rows = tile.tokens * tile.heads;
  const long first_column = (tile.kv_head * a.group + tile.first_head) * size;
  float* queries = scratch;
  float* sums = queries + rows * padded;
  float* totals = sums + rows * padded;
  float* scores = totals + rows * kLanes;
  float* wide_keys = scores + rows * kSpan;
  float* wide_values = wide_keys + kSpan * padded;
  float peaks[kMaxAttentionRows], rescale[kMaxAttentionRows], slopes[kMaxAttentionRows];
  long key_counts[kMaxAttentionRows];

  const float* key_steps = a.cache.static_steps ? a.cache.static_steps + tile.kv_head * size : nullptr;

  memset(sums, 0, rows * (padded + kLanes) * sizeof(float));
  for (long token = 0, row = 0; token < tile.tokens; token++) {
    const float* from = a.queries.data + (tile.first_row + token) * a.queries.stride + first_column;
    for (long head = 0; head < tile.heads; head++, row++) {
      memcpy(queries + row * padded, from + head * size, size * sizeof(float));
      for (long i = 0; key_steps && i < size; i++) queries[row * padded + i] *= key_steps[i];
      peaks[row] = -INFINITY;
      slopes[row] = a.slopes ? a.slopes[first_column / size + head] : 0.f;
      key_counts[row] = greater(tile.first_key_count + token, tile.open_count);
    }
  }

  const long keys = key_counts[rows - 1], oldest = greater(0, key_counts[0] - a.window) / kSpan * kSpan;
  auto span_at = [&](long first) { return locate_span<T>(a.cache, tile, first, lesser(kSpan, keys - first)); };
  Span<T> next = span_at(oldest);
  for (long first = oldest; first < keys; first += kSpan) {
    const Span<T> stored = next;
    if (first + kSpan < keys) next = span_at(first + kSpan);

    auto attend = [&]<long R, long V, class U>(long row, const Span<U>& span, const Span<U>* upcoming) {
      score_keys<R, V>(queries + row * padded, padded, size, span, upcoming, scores + row * kSpan);
      for (long r = row; r < row + R; r++)
        rescale[r] = weigh(a, stored, scores + r * kSpan, key_counts[r] - first, slopes[r], peaks[r], totals + r * kLanes);
      // The rows go together as far as the first of them sees, and then each by itself.
      const long common = greater(0, lesser(key_counts[row] - first, kSpan));
      add_whole_values<R, V>(scores + row * kSpan, rescale + row, span, 0, common, sums + row * padded, padded);
      for (long r = row + 1; r < row + R; r++) {
        const long own = lesser(key_counts[r] - first, kSpan);
        const float unchanged = 1.f;
        if (own > common) add_whole_values<1, 4>(scores + r * kSpan, &unchanged, span, common, own, sums + r * padded, padded);
      }
    };
    if (size == padded && rows <= 3 * kFewRows) {
      for (long row = 0; row < rows; row += kFewRows) {
        with_count<kFewRows>(lesser(kFewRows, rows - row), [&](auto height) {
          attend.template operator()<height.value, 4>(row, stored, &next);
        });
      }
    } else {
      const Span<float> wide = widen_span(stored, size, padded, wide_keys, wide_values);
      for_row_tiles(rows, [&](auto height, long row, long) {
        if (key_counts[row + height.value - 1] > first) attend.template operator()<height.value, 2>(row, wide, &wide);
      });
    }
  }

  for (long token = 0, row = 0; token < tile.tokens; token++) {
    float* out = a.out.data + (tile.first_row + token) * a.out.stride + first_column;
    for (long head = 0; head < tile.heads; head++, row++) {
      const float inverse = 1.f / sum_of(load(totals + row * kLanes));
      for (long i = 0; key_steps && i < size; i++) sums[row * padded + i] *= key_steps[a.cache.heads * size + i];
      for (long i = 0; i < size; i += kLanes) store_up_to(out + head * size + i, load(sums + row * padded + i) * inverse, size - i);
    }
  }
}

void attention(const AttentionArgs& a, const AttentionTile& tile, float* scratch) {
  with_cache_type(a.cache.dtype, [&](auto type) { attention_tile<decltype(type)>(a, tile, scratch); });
}

}  // namespace
}  // namespace tokenloom
