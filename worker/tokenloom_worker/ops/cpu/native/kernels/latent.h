// Latent attention: all heads read one key for each token, which is its latent and then its rotary key. The latent is
// the value too. Tiles, spans, segments and parts are those of attention_tile.h. The order of summation is that of attention.h.
//
// Layout. Keys are stored transposed, as ever, and there are no values beside them. So a few channels of a span at a
// time are transposed into L1, where all the rows of a tile take them as values.
//
// An 8-bit cache has two steps for a token, since a rotary key can be far larger than a latent: the rotary key's in the
// place of the keys', and the latent's in that of the values'. A score is then the sum of two chains, each times its step.
#pragma once

#include "attention.h"
#include "rotary.h"

namespace tokenloom {
namespace {

constexpr long kValueColumns = 64;  // transposed at a time

void latent_rotary(const LatentRotaryArgs& a, long row) {
  const Cache& cache = a.cache;
  const long latent = cache.head_size, size = cache.key_size, turning = size - latent;
  const float* angles = a.table.data + (a.positions ? a.positions[row] : row) * a.table.stride;
  for (long head = 0; head < a.heads; head++) {
    float* out = a.out.data + row * a.out.stride + head * size;
    memcpy(out, a.absorbed.data + row * a.absorbed.stride + head * latent, latent * sizeof(float));
    rotate_head(a.queries.data + row * a.queries.stride + (head + 1) * a.query_size - turning, out + latent, angles, turning, turning);
  }
  const float* key = a.keys.data + row * a.keys.stride;
  const long block = a.slots[row] / cache.block_size, offset = a.slots[row] % cache.block_size;
  float rotated[kMaxHeadSize];
  rotate_head(key + latent, rotated, angles, turning, turning);
  Cache rotary_part = cache;
  rotary_part.head_size = turning;
  with_cache_type(cache.dtype, [&](auto type) {
    auto* column = (decltype(type)*)cache.keys + block * size * cache.block_size + offset;
    put(cache, key, column, cache.block_size, block, offset, 0, 1);
    put(rotary_part, rotated, column + latent * cache.block_size, cache.block_size, block, offset, 0, 0);
  });
}

// Each round interleaves the first half of the vectors with the second.
TL_INLINE void transpose(Vec (&square)[kLanes]) {
#if defined(TL_AVX512)
#define TL_ZIP(h) h, 16 + h, 1 + h, 17 + h, 2 + h, 18 + h, 3 + h, 19 + h, 4 + h, 20 + h, 5 + h, 21 + h, 6 + h, 22 + h, 7 + h, 23 + h
#elif defined(TL_AVX2)  // within its halves, which it does fastest
#define TL_ZIP(h) h / 2, 8 + h / 2, 1 + h / 2, 9 + h / 2, 4 + h / 2, 12 + h / 2, 5 + h / 2, 13 + h / 2
#else
#define TL_ZIP(h) h, 4 + h, 1 + h, 5 + h
#endif
#if defined(__clang__)
#define TL_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TL_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif
  constexpr long kSide = kLanes == 8 ? 4 : kLanes;  // AVX2 transposes four quarters, and then swaps two of them
  constexpr int kUpper = kLanes / 2;
  TL_UNROLL for (long round = 1; round < kSide; round *= 2) {
    Vec zipped[kLanes];
    TL_UNROLL for (long pair = 0; pair < kLanes / 2; pair++) {
      const long first = pair / (kSide / 2) * kSide + pair % (kSide / 2);
      zipped[2 * pair] = TL_SHUFFLE(square[first], square[first + kSide / 2], TL_ZIP(0));
      zipped[2 * pair + 1] = TL_SHUFFLE(square[first], square[first + kSide / 2], TL_ZIP(kUpper));
    }
    TL_UNROLL for (long i = 0; i < kLanes; i++) square[i] = zipped[i];
  }
#if defined(TL_AVX2)
  TL_UNROLL for (long i = 0; i < 4; i++) {
    const Vec upper = square[i], lower = square[i + 4];
    square[i] = _mm256_permute2f128_ps(upper, lower, 0x20), square[i + 4] = _mm256_permute2f128_ps(upper, lower, 0x31);
  }
#endif
#undef TL_ZIP
#undef TL_SHUFFLE
}

// values[keys, kValueColumns] = the span's channels from `first`, `count` of them. The last one fills up its vector.
template <class T>
__attribute__((noinline)) void transpose_channels(const Span<T>& span, long first, long count, float* values) {
  for (long key = 0; key < span.count; key += kLanes) {
    const T* from = span.key_vector(key / kLanes) + first * span.key_stride;
    for (long column = 0; column < count; column += kLanes) {
      Vec square[kLanes];
      TL_UNROLL for (long i = 0; i < kLanes; i++) square[i] = load(from + lesser(column + i, count - 1) * span.key_stride);
      transpose(square);
      TL_UNROLL for (long i = 0; i < kLanes; i++) store(values + (key + i) * kValueColumns + column, square[i]);
    }
  }
}

// Every row's weights for one span, and the factors for its earlier sums.
template <class T>
void weigh_latents(const AttentionArgs& a, Attending& state, const float* queries, long query_stride, long first_key, const Span<T>& span,
                   Fetcher& next, float* weights, float* rescale) {
  const long latent = a.cache.head_size, size = a.cache.key_size;
  const float* const no_steps[kSpanGroups] = {};
  auto step = [&](long key, long part) { return load(span.steps[key / kKeyGroup] + key % kKeyGroup + part * a.cache.block_size); };
  Span<T> rotary_keys = span;
  for (const T*& group : rotary_keys.keys) group += latent * span.key_stride;
  for_row_tiles(state.rows, [&](auto height, long row, long) {
    constexpr long R = height.value, V = R <= kFewRows ? 4 : 2;
    const long seen = lesser(state.key_counts[row + R - 1] - first_key, kSpan);
    if (seen <= 0) return;
    float* scores = weights + row * kSpan;
    score_keys<R, V>(queries + row * query_stride, query_stride, sizeof(T) == 1 ? latent : size, span, next, seen, scores);
    if constexpr (sizeof(T) == 1) {
      alignas(64) float turned[R * kSpan];
      score_keys<R, V>(queries + row * query_stride + latent, query_stride, size - latent, rotary_keys, next, seen, turned);
      for (long r = 0; r < R; r++)
        for (long key = 0, at = r * kSpan; key < seen; key += kLanes, at += kLanes)
          store(scores + at, madd(load(scores + at), step(key, 1), load(turned + at) * step(key, 0)));
    }
    weigh(a, state, row, R, first_key, no_steps, scores, rescale + row);
    for (long at = 0; sizeof(T) == 1 && at < R * kSpan; at += kLanes) store(scores + at, load(scores + at) * step(at % kSpan, 1));
  });
}

// Adds `width` columns of a span's values to every row's sums, from `column` on.
__attribute__((noinline)) void add_latents(Attending& state, long first_key, const float* weights, const float* rescale, const float* values,
                                           long column, long width, Fetcher& next) {
  Span<float> span = {{}, {}, 0, kValueColumns, kSpan};
  for (long group = 0; group < kSpanGroups; group++) span.values[group] = values + group * kKeyGroup * kValueColumns;
  const long stride = state.stride;
  for_row_tiles(state.rows, [&](auto height, long row, long) {
    constexpr long R = height.value, V = R <= kFewRows ? 4 : 2;
    auto seen_by = [&](long r) { return greater(0, lesser(state.key_counts[row + r] - first_key, kSpan)); };
    if (seen_by(R - 1) == 0) return;
    const long common = seen_by(0);
    const float unchanged = 1.f, *own = weights + row * kSpan;
    float* sums = state.parts + row * stride + column;
    add_values<R, V>({own, rescale + row, 0, common, sums, stride, width}, span, next);
    for (long r = 1; common < kSpan && r < R; r++)
      if (seen_by(r) > common) add_values<1, 4>({own + r * kSpan, &unchanged, common, seen_by(r), sums + r * stride, stride, width}, span, next);
  });
}

template <class T>
void latent_tile(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Attending state;
  const long latent = state.size = a.cache.head_size, stride = state.stride = part_floats(latent), rows = state.rows = tile.tokens * tile.heads;
  const long size = a.cache.key_size, query_stride = part_floats(size);
  float *values = scratch, *weights = values + kSpan * kValueColumns, *queries = weights + rows * kSpan, rescale[kLatentRows];
  state.parts = queries + rows * query_stride, state.merged = state.parts + rows * stride;

  for (long row = 0; row < rows; row++) {
    const long token = row / tile.heads, head = tile.first_head + row % tile.heads;
    const float* from = a.queries.data + (tile.first_row + token) * a.queries.stride + head * size;
    for (long i = 0; i < size; i += kLanes) store(queries + row * query_stride + i, load_up_to(from + i, size - i) * (a.scale * kLog2e));
    state.slopes[row] = a.slopes ? a.slopes[head] * kLog2e : 0.f;
    state.own_counts[row] = tile.first_key_count + token;
    state.key_counts[row] = greater(state.own_counts[row], tile.open_count);
  }

  walk_spans<T>(a, tile, following, state, false, [&](long first_key, const Span<T>& span, Fetcher& next) {
    weigh_latents(a, state, queries, query_stride, first_key, span, next, weights, rescale);
    for (long column = 0; column < latent; column += kValueColumns) {
      const long count = lesser(kValueColumns, latent - column);
      transpose_channels(span, column, count, values);
      add_latents(state, first_key, weights, rescale, values, column, round_up(count, kLanes), next);
    }
  });
}

void latent_attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  with_cache_type(a.cache.dtype, [&](auto type) { latent_tile<decltype(type)>(a, tile, following, scratch); });
}

}  // namespace
}  // namespace tokenloom
