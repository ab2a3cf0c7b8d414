// Attention on the matrix unit, over a bfloat16 cache whose heads are whole steps. Tiles and parts are those of attention.h.
//
// Layout. A segment's keys, and its values, are copied into the pairs that the unit wants.
//
// Order. Queries and weights are rounded to bfloat16. A row's weights are relative to its largest score in the segment,
// and steps begin at absolute positions. A key that a row does not see has weight 0, which leaves its sums as they are
// if the value is finite. So where a later token's is not, each row gets a copy that ends with its own.
#pragma once

#include "amx.h"
#include "attention.h"

namespace tokenloom {
namespace {

constexpr long kScoreStride = kKeySegment + 16;  // so that the rows fall into different sets of L1

// One tile's keys `first` to `first + count`.
struct Segment {
  const Cache& cache;
  const AttentionTile& tile;
  long first, count;

  // Of a group of keys or values. A block's keys lie side by side, and its values one after another.
  TL_INLINE const BF16* group(const void* base, long key, long token_stride) const {
    const uint32_t at = first + key, block = at / (uint32_t)cache.block_size, offset = at % (uint32_t)cache.block_size;
    return (const BF16*)base + (tile.blocks[block] * cache.heads + tile.kv_head) * cache.block_size * cache.head_size + offset * token_stride;
  }
  TL_INLINE const BF16* keys(long key) const { return group(cache.keys, key, 1); }
  TL_INLINE const BF16* values(long key) const { return group(cache.values, key, cache.head_size); }
};

// Fetches a segment span by span, a little in every loop of the work on the one before.
struct SegmentFetcher {
  const Segment segment;
  long key = 0;
  Fetcher span = {{}, (long)((intptr_t)segment.cache.keys - (intptr_t)segment.cache.values)};

  TL_INLINE bool fetch() {
    if (span.done == span.size) {
      if (key >= segment.count) return false;
      for (const char*& group : span.values) group = (const char*)segment.values(lesser(key, segment.count - 1) / kKeyGroup * kKeyGroup), key += kKeyGroup;
      span.done = 0, span.size = kKeyGroup * segment.cache.head_size * sizeof(BF16);
    }
    return span.fetch<kLine>(), true;
  }
};

// [keys / 32, size / 2, 32, 2]
__attribute__((noinline)) void pair_keys(const Segment& segment, SegmentFetcher& next, char* out) {
  const long size = segment.cache.head_size, stride = segment.cache.block_size;
  const Bits lanes = (Bits)lane_numbers(), order = lanes | (lanes + 16) << 16;
  for (long key = 0; key < segment.count; key += kKeyGroup) {
    const BF16* from = segment.keys(key);
    char* to = out + key / 32 * size * kLine + key % 32 * 4;
    keep_awake();
    for (long i = 0; i < size; i += 16) {
      next.fetch();
      TL_UNROLL for (long pair = 0; pair < 8; pair++, from += 2 * stride, to += 2 * kLine)
        store((float*)to, (Vec)shuffled(joined(read<__m256i>(from), read<__m256i>(from + stride)), (Halves)order));
    }
  }
}

// [size / 32, kKeySegment / 2, 32, 2], with zeros from `count` to the end of its step.
__attribute__((noinline)) void pair_values(const Segment& segment, long count, SegmentFetcher& next, char* out) {
  const long size = segment.cache.head_size;
  const Bits lanes = (Bits)lane_numbers(), fours = lanes % 2 + lanes / 4 * 2 + (lanes & 2) * 4;  // as unpacking takes them
  for (long key = 0; key < round_up(count, kStepInputs); key += kKeyGroup) {
    const BF16* from = key < count ? segment.values(key) : nullptr;
    keep_awake();
    for (long i = 0; i < size; i += 32) {
      next.fetch();
      char* to = out + i * kKeySegment * 2 + key * kLine;
      auto copy = [&](long present) __attribute__((always_inline)) {
        TL_UNROLL for (long j = 0; j < kKeyGroup; j += 2) {
          auto token = [&](long at) { return at < present ? (Wide)shuffled(read<Bits>(from + at * size + i), fours) : Wide{}; };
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

bool finite_from(const Segment& segment, long key) {
  Bits overflowed = {};
  for (; key < segment.count; key++) {
    const BF16* values = segment.values(key);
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
__attribute__((noinline)) void weigh_segment(const AttentionArgs& a, const Sight& sight, long row, long rows, long first_key,
                                             long count, float* scores, float* parts) {
  const float* const no_steps[kSpanGroups] = {};
  const long stride = part_floats(a.cache.head_size);
  const bool adjusted = a.cap || a.slopes;
  for (long r = 0; r < rows; r++) {
    float* own = scores + r * kScoreStride;
    Vec best[2] = {splat(kNoPeak), splat(kNoPeak)};
    for (long key = 0, visible = sight.key_counts[row + r] - first_key; key < count; key += kSpan, visible -= kSpan) {
      if (adjusted || visible < kSpan || visible > a.window)
        adjust_scores(a, no_steps, own + key, visible, sight.own_counts[row + r] - first_key - key, sight.slopes[row + r]);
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
      store_narrowed((BF16*)own + key, first, second);
    }
    end[kTotalAt] = sum_of(total);
  }
}

void unit_attention(const AttentionArgs& a, const AttentionTile& tile, const AttentionTile& following, float* scratch) {
  Sight sight;
  const long size = a.cache.head_size, stride = part_floats(size), rows = tile.tokens * tile.heads;
  const long first_head = tile.kv_head * a.group + tile.first_head, query_bytes = 2 * size;
  float *scores = scratch, *parts = scores + kFullRows * kScoreStride, *merged = parts + kFullRows * stride;
  char *queries = (char*)(merged + rows * stride), *keys = queries + (rows + kFullRows) * query_bytes;
  float* shared = tile.parts < 0 ? nullptr : (float*)*a.workspace + tile.parts;

  for (long token = 0, row = 0; token < tile.tokens; token++) {
    const float *from = a.queries.data + (tile.first_row + token) * a.queries.stride + first_head * size, scale = a.scale * kLog2e;
    for (long head = 0; head < tile.heads; head++, row++, from += size) {
      for (long i = 0; i < size; i += 32) store_narrowed(queries + row * query_bytes + 2 * i, load(from + i) * scale, load(from + i + kLanes) * scale);
      sight.slopes[row] = a.slopes ? a.slopes[first_head + head] * kLog2e : 0.f;
      sight.own_counts[row] = tile.first_key_count + token;
      sight.key_counts[row] = greater(sight.own_counts[row], tile.open_count);
    }
  }

  auto segment_at = [&](const AttentionTile& of, long first) {
    return Segment{a.cache, of, first, lesser(round_up(first + 1, kKeySegment), of.end_key) - first};
  };
  set_height(lesser(rows, kHalfRows));
  clear_parts(merged, rows, stride);
  for (long first = tile.first_key; first < tile.end_key;) {
    const Segment segment = segment_at(tile, first);
    const long end = first + segment.count;
    SegmentFetcher next = {end < tile.end_key ? segment_at(tile, end) : segment_at(following, following.first_key)};
    auto seen_by = [&](long row) { return greater(0, lesser(sight.key_counts[row] - first, segment.count)); };
    const long together = finite_from(segment, seen_by(0)) ? kFullRows : 1;
    char* values = rows <= together ? keys : keys + kKeySegment * query_bytes;  // one block is done with the keys by then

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
        weigh_segment(a, sight, row, height, first, count, scores, parts);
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

}  // namespace
}  // namespace tokenloom
