// The search of ops/scale_search.py, bit for bit.
//
// Layout. Each lane has a row of its own, so no sum crosses lanes. With that, and with no fused multiply-adds, workers on
// any CPU hold the same weights.
#pragma once

#include "bytes.h"

namespace tokenloom {
namespace {

constexpr float kLargestScale = 127;

TL_INLINE Vec nearest(Vec x) { return x + kToInteger - kToInteger; }

// As the instructions, which GCC passes over for a comparison and a blend where it can see a constant.
TL_INLINE Vec between(Vec x, Vec low, Vec high) {
#if defined(TL_AVX2)
  return _mm256_min_ps(_mm256_max_ps(x, low), high);
#else
  return x = larger(x, low), x < high ? x : high;
#endif
}

// The least float16 that is no smaller, if there is one.
float up_to_half(float x) {
  int exponent;
  frexpf(x, &exponent);
  const float spacing = ldexpf(1.f, greater(exponent - 11, -24));
  return ceilf(x / spacing) * spacing;
}

// The weight of the largest magnitude. `poison` becomes NaN if one is not finite.
TL_INLINE Vec peak_of(const Vec* weights, long count, Vec& poison) {
  Vec low = weights[0], high = weights[0], zeros = {};
  for (long i = 0; i < count; i++) low = weights[i] < low ? weights[i] : low, high = larger(weights[i], high), zeros += weights[i] * 0.f;
  poison += zeros;
  return high > -low ? high : low;
}

// Of a group whose weights have been multiplied by `per_unit`.
TL_INLINE Vec best_scale(const SearchArgs& a, const Vec* weights, Vec peak, Vec per_unit, Vec low, Vec high) {
  Vec best = {}, least = splat(INFINITY);
  for (long tried = 0; tried < a.peak_level_count; tried++) {
    const Vec size = between(nearest(magnitude(peak) * per_unit / a.peak_levels[tried]), splat(1), splat(kLargestScale));
    const Vec scale = peak > 0.f ? -size : size, inverse = 1.f / scale;
    Vec sums[4] = {};
    for (long i = 0; i < a.group; i += 4) {
      TL_UNROLL for (long j = 0; j < 4; j++) {
        const Vec exact = weights[i + j] * inverse, miss = exact - nearest(between(exact, low, high));
        sums[j] += miss * miss;
      }
    }
    const Vec error = (sums[0] + sums[2] + (sums[1] + sums[3])) * (size * size);
    best = error < least ? scale : best, least = error < least ? error : least;
  }
  return best;
}

// `count` inputs from `first` on, of the given rows.
void search_super_group(const SearchArgs& a, const long (&rows)[kLanes], long first, long count) {
  Vec weights[kSuperGroup], peaks[kSuperGroup / 16], largest_peak = {}, poison = {}, super_scale = {};
  for (long lane = 0; lane < kLanes; lane++) {
    const float* row = a.weights + rows[lane] * a.depth + first;
    TL_UNROLL for (long i = 0; i < count; i++) ((float*)weights)[i * kLanes + lane] = row[i];
  }
  for (long group = 0; group < count / a.group; group++)
    largest_peak = larger(magnitude(peaks[group] = peak_of(weights + group * a.group, a.group, poison)), largest_peak);
  for (long lane = 0; lane < kLanes; lane++) {
    super_scale[lane] = up_to_half(largest_peak[lane] / (kLargestScale * a.least_peak_level)) + poison[lane];
    a.super_scales[rows[lane] * ceil_div(a.depth, kSuperGroup) + first / kSuperGroup] = super_scale[lane];
  }

  const Vec per_unit = super_scale > 0.f ? 1.f / super_scale : Vec{}, middle = splat(1 << (a.bits - 1)), low = -middle, high = middle - 1.f;
  for (long group = 0; group < count / a.group; group++) {
    Vec* own = weights + group * a.group;
    for (long i = 0; i < a.group; i++) own[i] *= per_unit;
    const Vec scale = best_scale(a, own, peaks[group], per_unit, low, high), inverse = 1.f / scale;
    const long column = first + group * a.group;
    const Ints scales = __builtin_convertvector(scale, Ints);
    for (long lane = 0; lane < kLanes; lane++) a.scales[(rows[lane] * a.depth + column) >> __builtin_ctzl(a.group)] = scales[lane];
    for (long i = 0; i < a.group; i += 4) {
      Bits words = {};  // four codes in each
      TL_UNROLL for (long j = 0; j < 4; j++) words |= ((Bits)(nearest(between(own[i + j] * inverse, low, high)) + middle + kToInteger) & 255) << 8 * j;
      TL_UNROLL for (long lane = 0; lane < kLanes; lane++) {
        const uint32_t word = words[lane];
        memcpy(a.codes + rows[lane] * a.depth + column + i, &word, sizeof word);
      }
    }
  }
}

void search_scales(const SearchArgs& a) {
  for (long row = 0; row < a.rows; row += kLanes) {
    long rows[kLanes];  // lanes past the last row repeat it
    for (long lane = 0; lane < kLanes; lane++) rows[lane] = lesser(row + lane, a.rows - 1);
    for (long first = 0; first < a.depth; first += kSuperGroup) search_super_group(a, rows, first, lesser(kSuperGroup, a.depth - first));
  }
}

}  // namespace
}  // namespace tokenloom
