// The search of ops/scale_search.py, bit for bit. It is compiled once, with four lanes and no fused multiply-adds, so that
// workers on any CPU hold the same weights.
#include "scale_search.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace tokenloom {
namespace {

typedef float Quad __attribute__((vector_size(16)));
typedef int32_t QuadInts __attribute__((vector_size(16)));

constexpr float kLargestScale = 127, kToInteger = 0x1.8p23f;  // adding the second rounds to the nearest, ties to even

template <class T>
T nearest(T x) { return x + kToInteger - kToInteger; }

#if defined(__SSE2__)  // against a constant, GCC would compare and blend
Quad larger(Quad a, Quad b) { return __builtin_ia32_maxps(a, b); }
Quad smaller(Quad a, Quad b) { return __builtin_ia32_minps(a, b); }
#else
Quad larger(Quad a, Quad b) { return a > b ? a : b; }
Quad smaller(Quad a, Quad b) { return a < b ? a : b; }
#endif

// The least float16 that is no smaller, if there is one.
float up_to_half(float x) {
  int exponent;
  std::frexp(x, &exponent);
  const float spacing = std::ldexp(1.f, std::max(exponent - 11, -24));
  return std::ceil(x / spacing) * spacing;
}

template <long Size>
struct Group {
  Quad quads[Size / 4];

  explicit Group(const float* weights) { std::memcpy(quads, weights, sizeof quads); }

  // The weight of the largest magnitude, or NaN if one is not finite.
  float peak() const {
    Quad low = quads[0], high = quads[0], poison = {};
    for (const Quad quad : quads) low = smaller(low, quad), high = larger(high, quad), poison += quad * 0.f;
    const float least = std::min({low[0], low[1], low[2], low[3]}), most = std::max({high[0], high[1], high[2], high[3]});
    return (most > -least ? most : least) + (poison[0] + poison[1] + poison[2] + poison[3]);
  }

  int8_t quantize(float peak, float super_scale, float middle, const std::vector<float>& peak_levels, uint8_t* codes) {
    auto levels = [low = Quad{} - middle, high = Quad{} + (middle - 1)](Quad exact) { return nearest(smaller(larger(exact, low), high)); };
    const float per_unit = super_scale > 0 ? 1 / super_scale : 0;
    for (Quad& quad : quads) quad *= per_unit;
    float best = 0, least = INFINITY;
    for (const float level : peak_levels) {
      const float size = std::clamp(nearest(std::abs(peak) * per_unit / level), 1.f, kLargestScale), scale = peak > 0 ? -size : size, inverse = 1 / scale;
      Quad sums = {};
      for (long i = 0; i < Size / 4; i++) {
        const Quad exact = quads[i] * inverse, miss = exact - levels(exact);
        sums += miss * miss;
      }
      const float error = (sums[0] + sums[2] + (sums[1] + sums[3])) * (size * size);
      best = error < least ? scale : best, least = std::min(least, error);
    }
    int32_t wide[Size];
    for (long i = 0; i < Size / 4; i++) {
      const QuadInts own = __builtin_convertvector(levels(quads[i] * (1 / best)) + middle, QuadInts);
      std::memcpy(wide + 4 * i, &own, sizeof own);
    }
    std::copy_n(wide, Size, codes);
    return best;
  }
};

// One super group. Returns its super scale, which is not finite if a weight is not.
template <long Size>
float search(const float* weights, long groups, float middle, const std::vector<float>& peak_levels, float* peaks, uint8_t* codes,
             int8_t* scales) {
  float largest = 0;
  for (long group = 0; group < groups; group++) {
    if (std::isnan(peaks[group] = Group<Size>(weights + group * Size).peak())) return NAN;
    largest = std::max(largest, std::abs(peaks[group]));
  }
  const float super_scale = up_to_half(largest / (kLargestScale * std::ranges::min(peak_levels)));
  for (long group = 0; group < groups; group++)
    scales[group] = Group<Size>(weights + group * Size).quantize(peaks[group], super_scale, middle, peak_levels, codes + group * Size);
  return super_scale;
}

}  // namespace

void search_scales(Grid<const float> weights, long bits, long group, long super_group, std::vector<float> peak_levels,
                   Grid<uint8_t> codes, Grid<int8_t> scales, Grid<float> super_scales) {
  const long rows = weights.shape(0), depth = weights.shape(1);
  if (bits < 2 || bits > 8 || (group != 16 && group != 32) || super_group < group || super_group % group || depth % group ||
      peak_levels.empty() || !(std::ranges::min(peak_levels) >= 1))
    throw std::invalid_argument("a search needs 2 to 8 bits, whole groups of 16 or 32, and levels of 1 or more to try");
  auto has = [=](const auto& grid, long inputs) { return (long)grid.shape(0) == rows && (long)grid.shape(1) == (depth + inputs - 1) / inputs; };
  if (!has(codes, 1) || !has(scales, group) || !has(super_scales, super_group)) throw std::invalid_argument("the results do not fit the weights");

  std::vector<float> peaks(super_group / group);
  float* super_scale = super_scales.data();
  for (long row = 0; row < rows; row++) {
    for (long first = 0; first < depth; first += super_group) {
      const long at = row * depth + first, groups = std::min(super_group, depth - first) / group;
      *super_scale++ = (group == 16 ? search<16> : search<32>)(weights.data() + at, groups, 1 << (bits - 1), peak_levels, peaks.data(),
                                                               codes.data() + at, scales.data() + at / group);
    }
  }
}

}  // namespace tokenloom
