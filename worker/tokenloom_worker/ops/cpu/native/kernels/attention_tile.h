// What the kernels of attention over the paged cache share: a tile's walk over its keys, its masks, and the merging of its sums.
//
// Order. Keys are taken in spans, and spans in segments, both at absolute positions. Scores are in units of log 2. Each segment
// starts from nothing, so threads may share a row's keys. Their parts are merged first to last, whoever made them. Later tokens
// in the tile, and slots past its last token, may hold anything, NaN too: a row's scores for them are replaced. Keys before a row's
// window get weight 0, which leaves its sums as they are. A head's sink joins the total last, after all parts are merged.
#pragma once

#include "bytes.h"

namespace tokenloom {
namespace {

constexpr long kSpan = kKeySpan;
constexpr float kLog2e = 1.44269504f;
constexpr float kNoPeak = -3e38f;  // finite, so that a row which has seen nothing gets weights of 0, not NaN
constexpr long kSpanVectors = kSpan / kLanes, kSpanGroups = kSpan / kKeyGroup;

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
    if (cache.token_steps) {
      span.steps[group] = cache.token_steps + 2 * slots + offset;
      __builtin_prefetch(span.steps[group]);
      __builtin_prefetch(span.steps[group] + cache.block_size);
    }
    span.keys[group] = (const T*)cache.keys + page + offset;
    span.values[group] = (const T*)cache.values + page + offset * cache.head_size;
  }
  return span;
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

// What a tile's rows have summed so far, and how far each of them sees.
struct Attending {
  long rows, size, stride;
  float *queries, *parts, *merged;  // [rows, stride]; the parts of this segment, and of those before it
  float* spare;                     // the rest of the scratch
  float peaks[kMaxAttentionRows + kLanes], slopes[kMaxAttentionRows];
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

// Lays a tile out in `scratch`, with its queries in units of log 2.
void begin_tile(const AttentionArgs& a, const AttentionTile& tile, float* scratch, Attending& state) {
  const long size = state.size = a.cache.head_size, stride = state.stride = part_floats(size), rows = state.rows = tile.tokens * tile.heads;
  const long first_head = tile.kv_head * a.group + tile.first_head;
  float* queries = state.queries = scratch;
  state.parts = queries + rows * stride, state.merged = state.parts + rows * stride, state.spare = state.merged + rows * stride;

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
}

// Calls add_span(first key, span, fetcher) for each span of the tile, and passes on each segment's parts.
// With `dealt`, each two vectors of a row's sums are its even elements and its odd ones.
template <class T, class AddSpan>
TL_INLINE void walk_spans(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, Attending& state, bool dealt, AddSpan add_span) {
  const long size = state.size, stride = state.stride, rows = state.rows;
  float* shared = tile.parts < 0 ? nullptr : (float*)*a.workspace + tile.parts;
  // A latent cache has only keys, so the two halves of a group stand for its keys and its values.
  const bool latent = a.cache.key_size;
  Cache stored_as = a.cache;
  if (latent) stored_as.head_size = a.cache.key_size;
  const long fetched_bytes = kKeyGroup * stored_as.head_size * sizeof(T) / (latent ? 2 : 1);
  const long keys_from_values = latent ? fetched_bytes : (intptr_t)a.cache.keys - (intptr_t)a.cache.values;
  auto span_at = [&](const AttentionTile& of, long first) { return locate_span<T>(stored_as, of, first, lesser(kSpan, of.end_key - first)); };
  const Span<T> after = span_at(following, following.first_key);
  Span<T> next = span_at(tile, tile.first_key);
  clear_parts(state.merged, rows, stride);
  for (long first = tile.first_key; first < tile.end_key;) {
    memset(state.parts, 0, rows * stride * sizeof(float));
    for (long row = 0; row < rows; row++) state.peaks[row] = kNoPeak, state.totals[row] = Vec{};
    for (const long end = lesser(round_up(first + 1, kKeySegment), tile.end_key); first < end; first += kSpan) {
      const Span<T> stored = next;
      next = first + kSpan < tile.end_key ? span_at(tile, first + kSpan) : after;
      Fetcher fetcher = {{}, keys_from_values, 0, fetched_bytes};
      // A short span leaves little time to fetch the next tile's first, so that begins a span earlier.
      for (long group = 0, own = ceil_div(next.count, kKeyGroup); group < kSpanGroups; group++)
        fetcher.values[group] = (const char*)(group < own ? next.values[group] : after.values[group - own]);
      add_span(first, stored, fetcher);
      while (fetcher.done < fetcher.size) fetcher.fetch<64>();  // after a short span
    }
    for (long row = 0; row < rows; row++) {
      float* part = state.parts + row * stride;
      for (long i = 0; dealt && i < size; i += 2 * kLanes) store_interleaved(part + i, load(part + i), load(part + i + kLanes));
      part[stride + kPeakAt] = state.peaks[row], part[stride + kTotalAt] = sum_of(state.totals[row]);
    }
    if (shared) memcpy(shared, state.parts, rows * stride * sizeof(float)), shared += rows * stride;
    else merge_parts(state.merged, state.parts, rows, stride);
  }
  if (!shared) write_results(a, tile, state.merged);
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
