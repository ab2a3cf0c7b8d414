// Attention within whole texts that lie one after another in a batch. It needs no KV cache.
//
// Layout. A row holds all query heads, then all key heads, then all value heads. A tile is some consecutive queries of
// one text and head. They are turned into panels of [head size, kPanel] with a query in each lane, and scores and results
// have the same lanes. So keys and values are used as they lie, and the softmax needs no sum across lanes.
//
// Order. Keys are taken in blocks of kPackedKeys from the text's start, with an online softmax in base 2. A score is one
// chain of multiply-adds over the head, and a result one over the keys. Nothing depends on other texts.
#pragma once

#include "linear.h"
#include "rotary.h"

namespace tokenloom {
namespace {

constexpr long kPackedKeys = 96;

// sums[r] = sums[r] * kept + the sum over k of x[r * row_step + k * depth_step] * panel[k], for V vectors of queries.
struct LaneProduct {
  const float* x;
  long row_step, depth_step, depth;
  const float* panel;
  const float* kept;  // by query; null starts the sums from zero
  float* sums;
};

template <long R, long V>
__attribute__((noinline)) void multiply_lanes(const LaneProduct& job, long row) {
  Vec sums[R][V];
  float* out = job.sums + row * kPanel;
  TL_UNROLL for (long r = 0; r < R; r++)
    TL_UNROLL for (long v = 0; v < V; v++) sums[r][v] = job.kept ? load(out + r * kPanel + v * kLanes) * load(job.kept + v * kLanes) : Vec{};
  const long row_step = job.row_step, depth_step = job.depth_step;
  const float* x = job.x + row * row_step;
  TL_UNROLL_TWICE for (const float *panel = job.panel, *end = panel + job.depth * kPanel; panel != end; panel += kPanel, x += depth_step) {
    Vec lanes[V];
    TL_UNROLL for (long v = 0; v < V; v++) lanes[v] = load(panel + v * kLanes);
    TL_UNROLL for (long r = 0; r < R; r++) {
      const Vec factor = splat(x[r * row_step]);
      TL_UNROLL for (long v = 0; v < V; v++) accumulate(sums[r][v], factor, lanes[v]);
    }
  }
  TL_UNROLL for (long r = 0; r < R; r++) TL_UNROLL for (long v = 0; v < V; v++) store(out + r * kPanel + v * kLanes, sums[r][v]);
}

void multiply_lanes(const LaneProduct& job, long rows, long vectors) {
  for_row_tiles(rows, [&](auto height, long row, long) {
    if (vectors == 2) multiply_lanes<height.value, 2>(job, row);
    else multiply_lanes<height.value, 1>(job, row);
  });
}

// Applies the cap, the biases and the mask to one vector of queries. `ahead` is how far its first query is past key 0.
void adjust_scores(const PackedAttentionArgs& a, long head, float* scores, long keys, long ahead) {
  constexpr float kLog2E = 1.44269504f;
  if (a.cap) {
    const float cap = a.cap * kLog2E;
    for (long k = 0; k < keys; k++) store(scores + k * kPanel, (sigmoid(load(scores + k * kPanel) * (2 / cap)) * 2.f - 1.f) * cap);
  }
  if (a.biases.data) {
    const float* biases = a.biases.data + head * a.biases.stride;
    for (long k = 0, at = a.longest - 1 + ahead; k < keys; k++, at--)
      store(scores + k * kPanel, madd(load_up_to(biases + at, 2 * a.longest - 1 - at), splat(kLog2E), load(scores + k * kPanel)));
  }
  const int32_t nearest = a.causal ? 0 : 1 - a.window, farthest = a.window - 1;
  if (ahead - (keys - 1) >= nearest && ahead + kLanes - 1 <= farthest) return;
  for (long k = 0; k < keys; k++) {
    const Ints distance = lane_numbers() + (int32_t)(ahead - k);
    store(scores + k * kPanel, (distance >= nearest) & (distance <= farthest) ? load(scores + k * kPanel) : splat(-INFINITY));
  }
}

// Turns one vector of queries' scores into weights, and returns the factor for what was summed before.
Vec weigh_scores(float* scores, long keys, float* peak, float* total) {
  Vec even = load(peak), odd = even;
  for (long k = 0; k < keys; k += 2)
    even = larger(load(scores + k * kPanel), even), odd = larger(load(scores + lesser(k + 1, keys - 1) * kPanel), odd);
  const Vec highest = larger(even, odd), kept = exp2_negative(load(peak) - highest);
  Vec sum = load(total) * kept;
  for (long k = 0; k < keys; k++) {
    const Vec weight = exp2_negative(load(scores + k * kPanel) - highest);
    store(scores + k * kPanel, weight);
    sum += weight;
  }
  store(peak, highest), store(total, sum);
  return kept;
}

// A thread's next tile is mostly the same text's next head. Its rows are far apart, and often in another core's cache.
TL_INLINE void fetch_next_head(const PackedAttentionArgs& a, const PackedTile& tile, long first, long count) {
  const long head = tile.head + 1, kv_head = head / (a.heads / a.kv_heads), size = a.head_size;
  for (long row = tile.first_row + first; row < tile.first_row + first + count; row++) {
    const float* x = a.qkv.data + row * a.qkv.stride;
    for (long i = 0; i < size; i += 16) {
      __builtin_prefetch(a.out.data + row * a.out.stride + tile.head * size + i, 1, 2);
      __builtin_prefetch(x + head * size + i, 0, 2);
      __builtin_prefetch(x + (a.heads + kv_head) * size + i, 0, 2);
      __builtin_prefetch(x + (a.heads + a.kv_heads + kv_head) * size + i, 0, 2);
    }
  }
}

void packed_attention(const PackedAttentionArgs& a, const PackedTile& tile, float* scratch) {
  const long size = a.head_size, padded = round_up(size, kLanes), kv_head = tile.head / (a.heads / a.kv_heads), lanes = round_up(tile.queries, kPanel);
  float *queries = scratch, *results = queries + lanes * size, *peaks = results + lanes * size, *totals = peaks + lanes;
  float *keys = totals + lanes, *values = keys + kPackedKeys * padded, *scores = values + kPackedKeys * padded;
  auto copy_head = [&](long token, long head, bool rotates, float* to) __attribute__((always_inline)) {
    const long row = tile.first_row + token;
    const float* x = a.qkv.data + row * a.qkv.stride + head * size;
    if (rotates && a.rotary_size) return rotate_head(x, to, a.table.data + (a.positions ? a.positions[row] : row) * a.table.stride, a.rotary_size, size);
    for (long i = 0; i < size; i += kLanes) store(to + i, load_up_to(x + i, size - i));
  };
  auto lane_of = [=](float* panels, long query) { return panels + query / kPanel * kPanel * size + query % kPanel; };

  const float scale = a.scale * 1.44269504f;
  memset(queries + (lanes - kPanel) * size, 0, kPanel * size * sizeof(float));
  memset(results, 0, lanes * size * sizeof(float));
  for (long q = 0; q < lanes; q++) peaks[q] = -3e38f, totals[q] = 0;
  for (long q = 0; q < tile.queries; q++) {
    float *lane = lane_of(queries, q), *query = keys;
    copy_head(tile.first_query + q, tile.head, true, query);
    for (long i = 0; i < size; i++) lane[i * kPanel] = query[i] * scale;
  }

  // The keys that any of so many queries sees.
  auto first_seen = [&](long query) { return greater(0, query - a.window + 1); };
  auto end_seen = [&](long query, long count) { return lesser(tile.length, query + count + (a.causal ? 0 : a.window - 1)); };
  const long end = end_seen(tile.first_query, tile.queries);
  for (long block = first_seen(tile.first_query) / kPackedKeys * kPackedKeys; block < end; block += kPackedKeys) {
    for (long key = block; key < lesser(block + kPackedKeys, end); key++) {
      copy_head(key, a.heads + kv_head, true, keys + (key - block) * padded);
      copy_head(key, a.heads + a.kv_heads + kv_head, false, values + (key - block) * padded);
    }
    for (long q = 0; q < tile.queries; q += kPanel) {
      const long query = tile.first_query + q, count = lesser(kPanel, tile.queries - q), vectors = ceil_div(count, kLanes);
      const long first = greater(block, first_seen(query)), seen = lesser(block + kPackedKeys, end_seen(query, count)) - first;
      if (seen <= 0) continue;
      float kept[kPanel];
      multiply_lanes({keys + (first - block) * padded, padded, 1, size, queries + q * size, nullptr, scores}, seen, vectors);
      for (long lane = 0; lane < count; lane += kLanes) {
        if (block == 0) fetch_next_head(a, tile, query + lane, lesser(kLanes, count - lane));
        adjust_scores(a, tile.head, scores + lane, seen, query + lane - first);
        store(kept + lane, weigh_scores(scores + lane, seen, peaks + q + lane, totals + q + lane));
      }
      multiply_lanes({values + (first - block) * padded, 1, padded, seen, scores, kept, results + q * size}, size, vectors);
    }
  }

  for (long q = 0; q < tile.queries; q++) {
    const float *lane = lane_of(results, q), share = 1 / totals[q];
    float* out = a.out.data + (tile.first_row + tile.first_query + q) * a.out.stride + tile.head * size;
    for (long i = 0; i < size; i++) out[i] = lane[i * kPanel] * share;
  }
}

static_assert((2 * kPackedQueries + 2 * kPackedKeys) * kMaxHeadSize + 2 * kPackedQueries + kPackedKeys * kPanel <= kScratchFloats);

}  // namespace
}  // namespace tokenloom
