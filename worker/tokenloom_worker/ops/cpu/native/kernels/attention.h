// Causal attention over the paged cache, for prefill and decode alike.
//
// Layout. Keys are stored transposed, so a vector holds one element of consecutive tokens and a
// score needs no sum across lanes. The query heads of a group are rows of one tile, and share each
// load of keys and values.
//
// An 8-bit cache is widened as it is read. A token's steps go into its score and its weight; static steps into the
// queries and the result.
//
// Order. Keys are taken in spans, and spans in segments, both at absolute positions. A score is one chain over the
// head's elements, in units of log 2. After each span a row rescales its segment's sums to the largest score so far,
// and adds the values that it may see, first to last. Each segment starts from nothing, so threads may share a
// row's keys. Their parts are merged first to last, whoever made them. Later tokens in the tile, and slots past its last
// token, may hold anything, NaN too: a row's scores for them are replaced, and it never takes their
// values, not even with weight 0. Keys before a row's window get weight 0, which leaves its sums as they are.
// A head's sink joins the total last, after all parts are merged.
#pragma once

#include "dots.h"

namespace tokenloom {
namespace {

constexpr long kSpan = kKeySpan;
constexpr float kLog2e = 1.44269504f;
constexpr float kNoPeak = -3e38f;  // finite, so that a row which has seen nothing gets weights of 0, not NaN
constexpr long kSpanVectors = kSpan / kLanes, kSpanGroups = kSpan / kKeyGroup;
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

TL_INLINE void store_interleaved(float* to, Vec even, Vec odd) {
#if defined(TL_AVX2)
  const Vec low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
  store(to, _mm256_permute2f128_ps(low, high, 0x20)), store(to + kLanes, _mm256_permute2f128_ps(low, high, 0x31));
#else
  TL_UNROLL for (long i = 0; i < kLanes; i++) to[2 * i] = even[i], to[2 * i + 1] = odd[i];
#endif
}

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

// Fetches the next span a piece at a time, between the arithmetic on this one, and from all of its groups at once, since
// a core reads several streams faster than one. A block's keys are taken to lie as its values do.
struct Fetcher {
  const char* values[kSpanGroups];
  long keys_from_values, done = 0, size = 0;  // bytes, of a group

  template <long Bytes>
  TL_INLINE void fetch() {
    if (done >= size) return;
    TL_UNROLL for (long line = 0; line < Bytes; line += 64)
      TL_UNROLL for (const char* group : values) __builtin_prefetch(group + done + line, 0, 2), __builtin_prefetch(group + keys_from_values + done + line, 0, 2);
    done += round_up(Bytes, 64);
  }
};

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

// What a tile's rows have summed so far, and how far each of them sees.
struct Attending {
  long rows, size, stride;
  float *parts, *merged;  // [rows, stride]: of this segment, and of those before it
  float peaks[kMaxAttentionRows], slopes[kMaxAttentionRows];
  Vec totals[kMaxAttentionRows];
  long key_counts[kMaxAttentionRows], own_counts[kMaxAttentionRows];  // up to the last that it sees, and up to its own
};

// A row's scores with all that may change them. From the span's first key, `visible` counts those up to the last that the
// row sees, and `own` those up to its own, where its window ends.
__attribute__((noinline)) void adjust_scores(const AttentionArgs& a, const float* const* steps, float* scores, long visible, long own, float slope) {
  const long expired = lesser(own - a.window, kSpan);
  const float cap = a.cap * kLog2e;
  for (long key = 0; key < kSpan; key += kLanes) {
    const Ints keys = lane_numbers() + (int32_t)key;
    Vec score = load(scores + key);
    if (steps[0]) score *= load(steps[key / kKeyGroup] + key % kKeyGroup);
    if (cap) score = (sigmoid(score * (2 / cap)) * 2.f - 1.f) * cap;
    if (a.slopes) score = madd(floats(keys - (int32_t)(visible - 1)), splat(slope), score);
    store(scores + key, (keys < (int32_t)greater(expired, 0)) | (keys >= (int32_t)visible) ? splat(-INFINITY) : score);
  }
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
void attend(const AttentionArgs& a, Attending& state, const float* queries, long first_key, const Span<T>& span, Fetcher& next,
            const float* const* steps) {
  alignas(64) float scores[kTileRows * kSpan];
  float rescale[kTileRows];
  const long stride = state.stride, width = round_up(state.size, kLanes);
  for_row_tiles(state.rows, [&](auto height, long row, long) {
    constexpr long R = height.value, V = R <= kFewRows ? 4 : 2;
    auto seen_by = [&](long r) { return greater(0, lesser(state.key_counts[row + r] - first_key, kSpan)); };
    if (seen_by(R - 1) == 0) return;
    score_keys<R, V>(queries + row * stride, stride, state.size, span, next, seen_by(R - 1), scores);
    weigh(a, state, row, R, first_key, steps, scores, rescale);
    // The rows go together as far as the first of them sees, and then each by itself.
    const long common = seen_by(0);
    const float unchanged = 1.f;
    add_values<R, V>({scores, rescale, 0, common, state.parts + row * stride, stride, width}, span, next);
    for (long r = 1; common < kSpan && r < R; r++)
      if (seen_by(r) > common) add_values<1, 4>({scores + r * kSpan, &unchanged, common, seen_by(r), state.parts + (row + r) * stride, stride, width}, span, next);
  });
}

constexpr long kPeakAt = -2, kTotalAt = -1;  // from a part's end

void clear_parts(float* parts, long rows, long stride) {
  memset(parts, 0, rows * stride * sizeof(float));
  for (long row = 1; row <= rows; row++) parts[row * stride + kPeakAt] = kNoPeak;
}

// A part without any weight leaves the sums as they are.
void merge_parts(float* merged, const float* parts, long rows, long stride) {
  for (long first = 0; first < rows; first += kLanes) {
    const long count = lesser(kLanes, rows - first);
    float kept[kLanes] = {}, added[kLanes] = {};
    for (long r = 0; r < count; r++) {
      float& peak = merged[(r + 1) * stride + kPeakAt];
      const float old = peak, own = parts[(r + 1) * stride + kPeakAt];
      peak = own > old ? own : old, kept[r] = old - peak, added[r] = own - peak;
    }
    store(kept, exp2_negative(load(kept))), store(added, exp2_negative(load(added)));
    for (long r = 0; r < count; r++, merged += stride, parts += stride) {
      for (long i = 0; i < stride - 16; i += kLanes) store(merged + i, madd(load(parts + i), splat(added[r]), load(merged + i) * kept[r]));
      merged[stride + kTotalAt] = merged[stride + kTotalAt] * kept[r] + parts[stride + kTotalAt] * added[r];
    }
  }
}

// What a row's sums are multiplied by, if the softmax has one more score.
float normalizer_with_sink(float peak, float total, float sink) {
  const float top = sink > peak ? sink : peak, kept = exp2_negative(splat(peak - top))[0];
  return kept / (total * kept + exp2_negative(splat(sink - top))[0]);
}

void write_results(const AttentionArgs& a, const AttentionTile& tile, float* merged) {
  const long size = a.cache.head_size, stride = part_floats(size);
  const float* steps = a.cache.static_steps ? a.cache.static_steps + (a.cache.heads + tile.kv_head) * size : nullptr;
  const float* sinks = a.sinks ? a.sinks + tile.kv_head * a.group + tile.first_head : nullptr;
  for (long token = 0; token < tile.tokens; token++) {
    float* out = a.out.data + (tile.first_row + token) * a.out.stride + (tile.kv_head * a.group + tile.first_head) * size;
    for (long head = 0; head < tile.heads; head++, merged += stride, out += size) {
      const float total = merged[stride + kTotalAt];
      const float inverse = sinks ? normalizer_with_sink(merged[stride + kPeakAt], total, sinks[head] * kLog2e) : 1.f / total;
      for (long i = 0; steps && i < size; i++) merged[i] *= steps[i];
      for (long i = 0; i < size; i += kLanes) store_up_to(out + i, load(merged + i) * inverse, size - i);
    }
  }
}

template <class T>
void attention_tile(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Attending state;
  const long size = state.size = a.cache.head_size, stride = state.stride = part_floats(size), rows = state.rows = tile.tokens * tile.heads;
  const long first_head = tile.kv_head * a.group + tile.first_head, padded = round_up(size, kLanes);
  float *queries = scratch, *wide_keys = scratch + 3 * rows * stride, *wide_values = wide_keys + kSpan * padded;
  state.parts = queries + rows * stride, state.merged = state.parts + rows * stride;
  float* shared = tile.parts < 0 ? nullptr : (float*)*a.workspace + tile.parts;
  const bool direct = size % (kLanes << kDealt<T>) == 0 && (rows <= 2 * kTileRows || kDealt<T> || sizeof(T) == 4);

  const float *key_steps = a.cache.static_steps ? a.cache.static_steps + tile.kv_head * size : nullptr, scale = a.scale * kLog2e;
  for (long token = 0, row = 0; token < tile.tokens; token++) {
    const float* from = a.queries.data + (tile.first_row + token) * a.queries.stride + first_head * size;
    for (long head = 0; head < tile.heads; head++, row++, from += size) {
      for (long i = 0; i < size; i += kLanes) store(queries + row * stride + i, load_up_to(from + i, size - i) * scale);
      for (long i = 0; key_steps && i < size; i++) queries[row * stride + i] *= key_steps[i];
      state.slopes[row] = a.slopes ? a.slopes[first_head + head] * kLog2e : 0.f;
      state.own_counts[row] = tile.first_key_count + token;
      state.key_counts[row] = greater(state.own_counts[row], tile.open_count);
    }
  }

  auto span_at = [&](const AttentionTile& of, long first) { return locate_span<T>(a.cache, of, first, lesser(kSpan, of.end_key - first)); };
  Span<T> next = span_at(tile, tile.first_key);
  clear_parts(state.merged, rows, stride);
  for (long first = tile.first_key; first < tile.end_key;) {
    memset(state.parts, 0, rows * stride * sizeof(float));
    for (long row = 0; row < rows; row++) state.peaks[row] = kNoPeak, state.totals[row] = Vec{};
    for (const long end = lesser(round_up(first + 1, kKeySegment), tile.end_key); first < end; first += kSpan) {
      const Span<T> stored = next;
      next = first + kSpan < tile.end_key ? span_at(tile, first + kSpan) : span_at(following, following.first_key);
      Fetcher fetcher = {{}, (long)((intptr_t)a.cache.keys - (intptr_t)a.cache.values), 0, kKeyGroup * size * (long)sizeof(T)};
      for (long group = 0; group < kSpanGroups; group++) fetcher.values[group] = (const char*)next.values[group];
      if (direct) {
        attend(a, state, queries, first, stored, fetcher, stored.steps);
      } else {
        const Span<float> wide = widen_span(stored, size, padded, wide_keys, wide_values);
        attend(a, state, queries, first, wide, fetcher, stored.steps);
      }
      while (fetcher.done < fetcher.size) fetcher.fetch<64>();  // after a short span
    }
    for (long row = 0; row < rows; row++) {
      float* part = state.parts + row * stride;
      for (long i = 0; kDealt<T> && direct && i < size; i += 2 * kLanes) store_interleaved(part + i, load(part + i), load(part + i + kLanes));
      part[stride + kPeakAt] = state.peaks[row], part[stride + kTotalAt] = sum_of(state.totals[row]);
    }
    if (shared) memcpy(shared, state.parts, rows * stride * sizeof(float)), shared += rows * stride;
    else merge_parts(state.merged, state.parts, rows, stride);
  }
  if (!shared) write_results(a, tile, state.merged);
}

// `following` is the tile that this thread is likely to take next.
void attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  with_cache_type(a.cache.dtype, [&](auto type) { attention_tile<decltype(type)>(a, tile, following, scratch); });
}

void merge_attention(const AttentionArgs& a, const AttentionTile& tile, float* merged) {
  const long rows = tile.tokens * tile.heads, stride = part_floats(a.cache.head_size);
  const float* parts = (const float*)*a.workspace + tile.parts;
  clear_parts(merged, rows, stride);
  for (long segment = tile.first_key / kKeySegment; segment * kKeySegment < tile.end_key; segment++, parts += rows * stride)
    merge_parts(merged, parts, rows, stride);
  write_results(a, tile, merged);
}

}  // namespace
}  // namespace tokenloom
