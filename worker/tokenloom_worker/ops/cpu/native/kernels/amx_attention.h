// Attention on the matrix unit, over a bfloat16 or 8-bit cache whose heads are whole steps. Tiles and parts are those of attention_tile.h.
//
// Layout. A segment's keys, and its values, are copied into the pairs that the unit wants. 8-bit ones become bfloat16 on
// the way, which is exact, and their steps go where they do in attention.h.
//
// Order. Queries and weights are rounded to bfloat16. A row's weights are relative to its largest score in the segment,
// and steps begin at absolute positions. A key that a row does not see has weight 0, which leaves its sums as they are
// if the value is finite. So where a later token's is not, each row gets a copy that ends with its own.
#pragma once

#include "amx.h"
#include "attention_tile.h"

namespace tokenloom {
namespace {

constexpr long kScoreStride = kKeySegment + 16;  // so that the rows fall into different sets of L1

// One tile's keys `first` to `first + count`.
template <class T>
struct Segment {
  const Cache& cache;
  const AttentionTile& tile;
  long first, count;

  // Where a key's block starts, in tokens, and how far into it the key is.
  struct Place { long slots, offset; };
  TL_INLINE Place place(long key) const {
    const uint32_t at = first + key, block = at / (uint32_t)cache.block_size;
    return {(tile.blocks[block] * cache.heads + tile.kv_head) * cache.block_size, at % (uint32_t)cache.block_size};
  }
  // Of a group. A block's keys lie side by side, and its values one after another.
  TL_INLINE const T* keys(long key) const { return (const T*)cache.keys + place(key).slots * cache.head_size + place(key).offset; }
  TL_INLINE const T* values(long key) const { return (const T*)cache.values + (place(key).slots + place(key).offset) * cache.head_size; }
  TL_INLINE const float* steps(long key) const { return cache.token_steps + 2 * place(key).slots + place(key).offset; }  // as in `Span`
};

// 32 bfloat16 numbers, from 16 elements at each place.
template <class T>
TL_INLINE Halves two_lines(const T* first, const T* second) {
  Halves both;
  store_narrowed(&both, load(first), load(second));
  return both;
}
TL_INLINE Halves two_lines(const BF16* first, const BF16* second) { return joined(read<__m256i>(first), read<__m256i>(second)); }

template <class T>
TL_INLINE Bits one_line(const T* from) { return sizeof(T) == 2 ? read<Bits>(from) : (Bits)two_lines(from, from + 16); }

// Fetches a segment span by span, a little in every loop of the work on the one before.
template <class T>
struct SegmentFetcher {
  const Segment<T> segment;
  long key = 0;
  Fetcher span = {{}, (long)((intptr_t)segment.cache.keys - (intptr_t)segment.cache.values)};

  TL_INLINE bool fetch() {
    if (span.done == span.size) {
      if (key >= segment.count) return false;
      for (const char*& group : span.values) group = (const char*)segment.values(lesser(key, segment.count - 1) / kKeyGroup * kKeyGroup), key += kKeyGroup;
      span.done = 0, span.size = kKeyGroup * segment.cache.head_size * sizeof(T);
    }
    return span.template fetch<kLine>(), true;
  }
};

// [keys / 32, size / 2, 32, 2]
template <class T>
__attribute__((noinline)) void pair_keys(const Segment<T>& segment, SegmentFetcher<T>& next, char* out) {
  const long size = segment.cache.head_size, stride = segment.cache.block_size;
  const Bits lanes = (Bits)lane_numbers(), order = lanes | (lanes + 16) << 16;
  for (long key = 0; key < segment.count; key += kKeyGroup) {
    const T* from = segment.keys(key);
    char* to = out + key / 32 * size * kLine + key % 32 * 4;
    keep_awake();
    for (long i = 0; i < size; i += 16) {
      next.fetch();
      TL_UNROLL for (long pair = 0; pair < 8; pair++, from += 2 * stride, to += 2 * kLine)
        store((float*)to, (Vec)shuffled(two_lines(from, from + stride), (Halves)order));
    }
  }
}

// [size / 32, kKeySegment / 2, 32, 2], with zeros from `count` to the end of its step.
template <class T>
__attribute__((noinline)) void pair_values(const Segment<T>& segment, long count, SegmentFetcher<T>& next, char* out) {
  const long size = segment.cache.head_size;
  const Bits lanes = (Bits)lane_numbers(), fours = lanes % 2 + lanes / 4 * 2 + (lanes & 2) * 4;  // as unpacking takes them
  for (long key = 0; key < round_up(count, kStepInputs); key += kKeyGroup) {
    const T* from = key < count ? segment.values(key) : nullptr;
    keep_awake();
    for (long i = 0; i < size; i += 32) {
      next.fetch();
      char* to = out + i * kKeySegment * 2 + key * kLine;
      auto copy = [&](long present) __attribute__((always_inline)) {
        TL_UNROLL for (long j = 0; j < kKeyGroup; j += 2) {
          auto token = [&](long at) { return at < present ? (Wide)shuffled(one_line(from + at * size + i), fours) : Wide{}; };
          const Wide first = token(j), second = token(j + 1);
          store((float*)(to + j * kLine), (Vec)_mm512_unpacklo_epi16(first, second));
          store((float*)(to + (j + 1) * kLine), (Vec)_mm512_unpackhi_epi16(first, second));
        }
      };
      if (count - key >= kKeyGroup) copy(kKeyGroup);
      else copy(count - key);
    }
  }
}

// 8-bit values always are.
template <class T>
bool finite_from(const Segment<T>& segment, long key) {
  Bits overflowed = {};
  for (; sizeof(T) == 2 && key < segment.count; key++) {
    const T* values = segment.values(key);
    for (long i = 0; i < segment.cache.head_size; i += 32) overflowed |= (read<Bits>(values + i) & 0x7f807f80) + 0x00800080;
  }
  return sum_of((Ints)(overflowed >> 15 & 0x10001)) == 0;
}

// 2^x for x <= 0, to a tenth of what bfloat16 loses. It is exactly 1 at 0 and exactly 0 below -126, and NaN stays NaN.
TL_INLINE Vec rough_exp2(Vec x) {
#if defined(TL_EMULATED)
  return exp2_negative(x);
#else
  const Vec r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Vec p = madd(madd(madd(splat(0.07706f), r, splat(0.22765f)), r, splat(0.69512f)), r, splat(1));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), p, x);
#endif
}

struct Sight {
  long key_counts[UnitKernels::kAttentionRows], own_counts[UnitKernels::kAttentionRows];
  float slopes[UnitKernels::kAttentionRows];
};

// Turns `count` scores of each row into bfloat16 weights, in place, and notes the row's peak and total in its part.
// `steps` has those of each group of keys, or nulls.
__attribute__((noinline)) void weigh_segment(const AttentionArgs& a, const Sight& sight, long row, long rows, long first_key,
                                             long count, const float* const* steps, float* scores, float* parts) {
  const long stride = part_floats(a.cache.head_size);
  const bool stepped = steps[0], adjusted = stepped || a.cap || a.slopes;
  for (long r = 0; r < rows; r++) {
    float* own = scores + r * kScoreStride;
    Vec best[2] = {splat(kNoPeak), splat(kNoPeak)};
    for (long key = 0, visible = sight.key_counts[row + r] - first_key; key < count; key += kSpan, visible -= kSpan) {
      if (adjusted || visible < kSpan || visible > a.window)
        adjust_scores(a, steps + key / kKeyGroup, own + key, visible, sight.own_counts[row + r] - first_key - key, sight.slopes[row + r]);
      TL_UNROLL for (long v = 0; v < kSpanVectors; v++) best[v % 2] = larger(load(own + key + v * kLanes), best[v % 2]);
    }
    parts[(r + 1) * stride + kPeakAt] = max_of(larger(best[0], best[1]));
  }
  for (long r = 0; r < rows; r++) {
    float *own = scores + r * kScoreStride, *end = parts + (r + 1) * stride;
    const Vec peak = splat(end[kPeakAt]);
    Vec total = {};
    TL_UNROLL_TWICE for (long key = 0; key < count; key += 2 * kLanes) {
      const Vec first = rough_exp2(load(own + key) - peak), second = rough_exp2(load(own + key + kLanes) - peak);
      total += first + second;
      // The step of a value that the row does not see may be NaN.
      auto with_step = [&](Vec weight, long group) { return weight == 0.f ? weight : weight * load(steps[key / kKeyGroup + group] + a.cache.block_size); };
      store_narrowed((BF16*)own + key, stepped ? with_step(first, 0) : first, stepped ? with_step(second, 1) : second);
    }
    end[kTotalAt] = sum_of(total);
  }
}

template <class T>
void unit_attention_tile(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Sight sight;
  const long size = a.cache.head_size, stride = part_floats(size), rows = tile.tokens * tile.heads;
  const long first_head = tile.kv_head * a.group + tile.first_head, query_bytes = 2 * size;
  float *scores = scratch, *parts = scores + kFullRows * kScoreStride, *merged = parts + kFullRows * stride;
  char *queries = (char*)(merged + rows * stride), *keys = queries + (rows + kFullRows) * query_bytes;
  float* shared = tile.parts < 0 ? nullptr : (float*)*a.workspace + tile.parts;

  const float* key_steps = a.cache.static_steps ? a.cache.static_steps + tile.kv_head * size : nullptr;
  for (long token = 0, row = 0; token < tile.tokens; token++) {
    const float *from = a.queries.data + (tile.first_row + token) * a.queries.stride + first_head * size, scale = a.scale * kLog2e;
    for (long head = 0; head < tile.heads; head++, row++, from += size) {
      auto query = [&](long i) { return key_steps ? load(from + i) * scale * load(key_steps + i) : load(from + i) * scale; };
      for (long i = 0; i < size; i += 32) store_narrowed(queries + row * query_bytes + 2 * i, query(i), query(i + kLanes));
      sight.slopes[row] = a.slopes ? a.slopes[first_head + head] * kLog2e : 0.f;
      sight.own_counts[row] = tile.first_key_count + token;
      sight.key_counts[row] = greater(sight.own_counts[row], tile.open_count);
    }
  }

  auto segment_at = [&](const AttentionTile& of, long first) {
    return Segment<T>{a.cache, of, first, lesser(round_up(first + 1, kKeySegment), of.end_key) - first};
  };
  set_height(lesser(rows, kHalfRows));
  clear_parts(merged, rows, stride);
  for (long first = tile.first_key; first < tile.end_key;) {
    const Segment<T> segment = segment_at(tile, first);
    const long end = first + segment.count;
    SegmentFetcher<T> next = {end < tile.end_key ? segment_at(tile, end) : segment_at(following, following.first_key)};
    auto seen_by = [&](long row) { return greater(0, lesser(sight.key_counts[row] - first, segment.count)); };
    const long together = finite_from(segment, seen_by(0)) ? kFullRows : 1;
    char* values = rows <= together ? keys : keys + kKeySegment * query_bytes;  // one block is done with the keys by then

    const float* steps[kKeySegment / kKeyGroup] = {};  // groups past the end repeat the last one
    for (long key = 0; a.cache.token_steps && key < kKeySegment; key += kKeyGroup)
      steps[key / kKeyGroup] = segment.steps(lesser(key, segment.count - 1) / kKeyGroup * kKeyGroup);

    pair_keys(segment, next, keys);
    for (long row = 0; row < rows; row += together) {
      const long height = lesser(together, rows - row), count = seen_by(row + height - 1);
      with_block(height, [&](auto block) __attribute__((always_inline)) {
        for (long key = 0; key < count; key += 32) {
          block.clear();
          for (long i = 0; i < size; i += kStepInputs)
            next.fetch(), block.template step<Passing::columns>({queries + row * query_bytes + 2 * i, query_bytes, kHalfRows * query_bytes}, keys + key * query_bytes + i * kLine);
          block.save(scores + key, kScoreStride);
        }
        weigh_segment(a, sight, row, height, first, count, steps, scores, parts);
        if (row == 0 || together == 1) pair_values(segment, together == 1 ? count : segment.count, next, values);
        for (long i = 0; i < size; i += 32) {
          block.clear();
          for (long key = 0; key < count; key += kStepInputs)
            next.fetch(), block.template step<Passing::columns>({(char*)scores + 2 * key, 4 * kScoreStride, 4 * kHalfRows * kScoreStride}, values + i * kKeySegment * 2 + key * kLine);
          block.save(parts + i, stride);
        }
      });
      if (shared) memcpy(shared, parts, height * stride * sizeof(float)), shared += height * stride;
      else merge_parts(merged + row * stride, parts, height, stride);
    }
    while (next.fetch()) continue;
    first = end;
  }
  if (!shared) write_results(a, tile, merged);
}

void unit_attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  const DType dtype = a.cache.dtype;
  (dtype == DType::i8 ? unit_attention_tile<I8> : dtype == DType::f8 ? unit_attention_tile<F8> : unit_attention_tile<BF16>)(a, tile, following, scratch);
}

}  // namespace
}  // namespace tokenloom
