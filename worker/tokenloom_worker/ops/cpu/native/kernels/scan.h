// The recurrence of a gated delta net or of Mamba-2, token by token; `Scan` in ops/recurrent.py has the formulas.
//
// Layout. A head's state is a [key size, value size] matrix, cut into strips of kStrip columns that lie one after the
// other. Columns never meet, so a strip stays in L1 while many tokens go by.
//
// Order. Each product of a query or a key with a column is one chain of multiply-adds down that column. The delta rule
// takes both from the state before the token, and adds the token's own share to the result. Nothing is summed across tokens.
#pragma once

#include "simd.h"

namespace tokenloom {
namespace {

constexpr long kStripVectors = 4, kStrip = kStripVectors * kLanes;
constexpr long kScannedTokens = 64;  // at a time, whose queries and keys stay in L2 from one strip to the next

// What one token is to all the columns of a head.
struct ScanToken {
  const float *query, *key, *value;
  float decay, strength, query_scale, key_scale, overlap;  // the last is query . key
};

TL_INLINE float dot_product(const float* x, const float* y, long size) {
  Vec sum = {};
  for (long i = 0; i < size; i += kLanes) sum = madd(load_up_to(x + i, size - i), load_up_to(y + i, size - i), sum);
  return sum_of(sum);
}

// Its functions are taken in double, so that their last bits do not depend on the C library.
ScanToken scan_token(const ScanArgs& a, long row, long head) {
  const float *x = a.x.data + row * a.x.stride, *controls = a.controls.data + row * a.controls.stride;
  const long keys = a.key_heads * a.key_size, own = head / (a.heads / a.key_heads) * a.key_size;
  ScanToken t = {x + own, x + keys + own, x + 2 * keys + head * a.value_size, 0, 0, 1, 1, 0};
  const double biased = controls[(a.delta ? a.heads : 0) + head] + a.step_bias[head];
  double step = biased > 20 ? biased : log1p(exp(biased));
  step = step < a.least_step ? a.least_step : step > a.most_step ? a.most_step : step;
  const double exponent = a.rates[head] * step;
  t.decay = exponent > 40 ? 0 : exp(-exponent);  // less would leave subnormal numbers, which are slow
  t.strength = a.delta ? 1 / (1 + exp(-(double)controls[head])) : step;
  if (a.delta) {
    t.query_scale = 1 / sqrtf((dot_product(t.query, t.query, a.key_size) + 1e-6f) * a.key_size);
    t.key_scale = 1 / sqrtf(dot_product(t.key, t.key, a.key_size) + 1e-6f);
    t.overlap = dot_product(t.query, t.key, a.key_size);
  }
  return t;
}

// Moves a whole strip on by one token, from `before` to `after`, which may be the same. `width` columns count.
// If `Fetches`, the strip that follows `before` is asked for meanwhile.
template <bool Delta, bool Fetches>
TL_INLINE void scan_strip(const ScanToken& t, long size, float skip, const float* before, float* after, long first, long width, float* out) {
  const Vec decay = splat(t.decay);
  const float *query = t.query, *key = t.key;
  Vec values[kStripVectors], written[kStripVectors], results[kStripVectors] = {}, recalled[kStripVectors] = {};
  if constexpr (Delta)
    for (long i = 0; i < size; i++) {
      const Vec q = splat(query[i]), k = splat(key[i]);
      TL_UNROLL for (long v = 0; v < kStripVectors; v++) {
        const Vec state = load(before + i * kStrip + v * kLanes);
        accumulate(results[v], q, state), accumulate(recalled[v], k, state);
      }
    }
  TL_UNROLL for (long v = 0; v < kStripVectors; v++) {
    values[v] = v * kLanes < width ? load_up_to(t.value + first + v * kLanes, width - v * kLanes) : Vec{};
    written[v] = Delta ? madd(recalled[v], splat(-t.decay * t.key_scale), values[v]) * (t.strength * t.key_scale) : values[v] * t.strength;
  }
  for (long i = 0; i < size; i++) {
    const Vec q = splat(query[i]), k = splat(key[i]);
    TL_UNROLL for (long v = 0; v < kStripVectors; v++) {
      if (Fetches && v * kLanes % 16 == 0) __builtin_prefetch(before + (size + i) * kStrip + v * kLanes, 0, 2);
      const Vec state = madd(k, written[v], load(before + i * kStrip + v * kLanes) * decay);
      store(after + i * kStrip + v * kLanes, state);
      if constexpr (!Delta) accumulate(results[v], q, state);
    }
  }
  TL_UNROLL for (long v = 0; v < kStripVectors; v++) {
    const Vec result = Delta ? madd(written[v], splat(t.overlap), results[v] * decay) * t.query_scale : madd(values[v], splat(skip), results[v]);
    store_up_to(out + first + v * kLanes, result, width - v * kLanes);
  }
}

// A whole strip moves straight from slot to slot where it can. A narrower one, at a head's end, is padded in the scratch.
template <bool Delta>
void scan_head(const ScanArgs& a, const StateRun& run, long head, float* scratch) {
  const long size = a.key_size, end = run.first + run.count;
  const float skip = Delta ? 0 : a.skip[head];
  const float* latest[kMaxHeadSize / kStrip];
  ScanToken tokens[kScannedTokens];
  for (long start = run.first; start < end; start += kScannedTokens) {
    const long count = lesser(kScannedTokens, end - start);
    for (long t = 0; t < count; t++) tokens[t] = scan_token(a, start + t, head);
    for (long first = 0; first < a.value_size; first += kStrip) {
      const long width = lesser(kStrip, a.value_size - first), offset = (head * a.value_size + first) * size;
      float* const own = scratch + first * size;
      const float*& now = latest[first / kStrip];
      if (start == run.first && run.source && width == kStrip) {
        now = run.source + offset;
      } else if (start == run.first) {
        now = (float*)memset(own, 0, size * kStrip * sizeof(float));
        for (long i = 0; i < size && run.source; i++) memcpy(own + i * kStrip, run.source + offset + i * width, width * sizeof(float));
      }
      for (long row = start; row < start + count; row++) {
        float* const kept = a.state.writes[row] < 0 ? nullptr : a.state.data + a.state.writes[row] * a.state.stride + offset;
        float *const next = kept && width == kStrip ? kept : own, *const out = a.out.data + row * a.out.stride + head * a.value_size;
        if (row == run.first) scan_strip<Delta, true>(tokens[0], size, skip, now, next, first, width, out);
        else scan_strip<Delta, false>(tokens[row - start], size, skip, now, next, first, width, out);
        for (long i = 0; i < size && kept && width < kStrip; i++) memcpy(kept + i * width, own + i * kStrip, width * sizeof(float));
        now = next;
      }
    }
  }
}

void scan(const ScanArgs& a, const StateRun& run, long head, float* scratch) {
  (a.delta ? scan_head<true> : scan_head<false>)(a, run, head, scratch);
}

static_assert(kMaxHeadSize * kMaxHeadSize <= kScratchFloats && kMaxHeadSize % kStrip == 0);

}  // namespace
}  // namespace tokenloom
