// Matrix multiplication in integers: activations rounded to 8 bits, with the quantized weights of coded.h.
//
// Layout. The rounded activations are [spans, rows] records, so that one pointer reaches all of a register tile's.
// After them, each row has a list of its outliers' columns, which ends in -1.
//
// Order. A run of inputs with one step is summed exactly: one span, or with a step for the whole row, the spans up
// to the next multiple of kRunSpans. The runs, times their steps and any group's scale, make one chain of
// multiply-adds. The row's outliers follow in that chain, and then comes any scale for the whole output.
#pragma once

#include "coded.h"

namespace tokenloom {
namespace {

constexpr long kRunSpans = 96;
// Without the dot-product instruction, operands take more of AVX2's few registers.
constexpr long kRoundedRows = kLanes == 16 ? kTileRows : 4;

TL_INLINE RoundedSpan* rounded(const CodedArgs& a) { return (RoundedSpan*)*a.workspace; }

TL_INLINE int32_t* outliers(const CodedArgs& a, long row) {
  return (int32_t*)(rounded(a) + ceil_div(a.weight.depth, kInputSpan) * a.rows) + row * (a.weight.depth + 1);
}

TL_INLINE int bias_of(const Coding& c) { return c.bits == 4 ? Quad<4>::kBias : Quad<8>::kBias; }

void round_row(const CodedArgs& a, long row) {
  const Rounding& rounding = a.rounding;
  const float* x = a.x.data + row * a.x.stride;
  const long depth = a.weight.depth, spans = ceil_div(depth, kInputSpan);
  auto inputs = [&](long k) __attribute__((always_inline)) {
    const Vec values = k < depth ? load_up_to(x + k, depth - k) : Vec{};
    if (!rounding.outliers) return values;
    return magnitude(values) >= rounding.outliers ? Vec{} : values;
  };
  auto peak_of = [&](long begin, long end) __attribute__((always_inline)) {
    Peak peak;
    for (long k = begin; k < end; k += kLanes) peak.add(inputs(k));
    return peak.value();
  };
  float step = 0;
  if (rounding.steps != Steps::span) step = peak_of(0, depth) / largest(I8{});
  if (rounding.steps == Steps::fixed) step = step * 0 + rounding.step;

  for (long span = 0; span < spans; span++) {
    const long first = span * kInputSpan;
    if (rounding.steps == Steps::span) step = peak_of(first, first + kInputSpan) / largest(I8{});
    RoundedSpan& record = rounded(a)[span * a.rows + row];
    const float inverse = inverse_of(step);
    Vec total = {};
    TL_UNROLL for (long i = 0; i < kInputSpan; i += kLanes) {
      const Vec shifted = clamp(inputs(first + i) * inverse, largest(I8{})) + kToInteger;
      store_bytes(record.values + i, (Ints)shifted);
      total += shifted - kToInteger;
    }
    record.step = step;
    // With zeros it is the sum's negative, which the kernel multiplies by each of them.
    record.offset = (int32_t)sum_of(total) * (a.coding.zeros ? -1 : bias_of(a.coding) - (1 << (a.coding.bits - 1)));
    if (rounding.steps != Steps::span && span % kRunSpans) rounded(a)[(span - span % kRunSpans) * a.rows + row].offset += record.offset;
  }
  if (!rounding.outliers) return;
  int32_t* listed = outliers(a, row);
  for (long k = 0; k < depth; k++)
    if (fabsf(x[k]) >= rounding.outliers) *listed++ = k;
  *listed = -1;
}

// Adds spans `begin` to `end` of R rows and P panels to `sums`. `ahead` is as in `Product`, with a step for each four inputs.
template <long R, long P, long Width>
__attribute__((noinline)) void multiply_rounded(const CodedArgs& a, long panel, long row, long begin, long end, float* sums,
                                                const char* ahead, long ahead_step) {
  const Coding c = a.coding;
  const long stride = a.weight.panel_bytes, rows = a.rows, run = a.rounding.steps == Steps::span ? 1 : end - begin;
  const long group_spans = c.groups > 1 ? c.group / kInputSpan : INT32_MAX;
  const char* codes = codes_at(a, panel, begin * kInputSpan);
  const RoundedSpan* x = rounded(a) + begin * rows + row;
  auto each = [&](auto visit) __attribute__((always_inline)) {
    TL_UNROLL for (long p = 0; p < P; p++) TL_UNROLL for (long v = 0; v < 2; v++) visit(p, v);
  };
  if (begin == 0) each([&](long p, long v) { TL_UNROLL for (long r = 0; r < R; r++) store(sums + (p * kBlockRows + r) * kPanel + v * kLanes, Vec{}); });

  for (long span = begin, group = begin / group_spans, left = group_spans - begin % group_spans; span < end; span += run) {
    const RoundedSpan* first = x;
    Ints dots[R][P][2];
    auto offsets = [&](auto use) __attribute__((always_inline)) {
      if (c.zeros) {
        each([&](long p, long v) __attribute__((always_inline)) {
          const Ints zero = zeros_at(c, panel + p, group, v) - Quad<Width>::kBias;
          TL_UNROLL for (long r = 0; r < R; r++) use(dots[r][p][v], small_product(zero, Ints{} + first[r].offset));
        });
      } else {
        each([&](long p, long v) __attribute__((always_inline)) { TL_UNROLL for (long r = 0; r < R; r++) use(dots[r][p][v], Ints{} + first[r].offset); });
      }
    };
    if constexpr (Quad<Width>::kSettled) offsets([](Ints& dot, Ints offset) { dot = offset; });
    else each([&](long p, long v) __attribute__((always_inline)) { TL_UNROLL for (long r = 0; r < R; r++) dots[r][p][v] = Ints{}; });

    for (const RoundedSpan* stop = x + run * rows; x != stop; x += rows) {
      _Pragma("GCC unroll 1") for (long i = 0; i < kInputSpan; i += 4, codes += kQuadBytes<Width>, ahead += ahead_step) {
        TL_UNROLL for (long p = 0; p < P; p++) {
          TL_UNROLL for (long line = 0; line < kQuadBytes<Width>; line += 64) __builtin_prefetch(ahead + p * stride + line, 0, 2);
          const Bits words = read<Bits>(codes + p * stride);
          Quad<Width> low, high;
          low.set(Width == 4 ? words & 0x0f0f0f0f : words);
          high.set(Width == 4 ? words >> 4 & 0x0f0f0f0f : read<Bits>(codes + p * stride + sizeof words));
          TL_UNROLL for (long r = 0; r < R; r++) {
            const Ints inputs = Ints{} + read<int32_t>(x[r].values + i);
            low.add(dots[r][p][0], inputs);
            high.add(dots[r][p][1], inputs);
          }
        }
      }
    }

    if constexpr (!Quad<Width>::kSettled) offsets([](Ints& dot, Ints offset) { dot = Quad<Width>::settle(dot) + offset; });
    auto add = [&](long p, long v, auto factor) __attribute__((always_inline)) {
      TL_UNROLL for (long r = 0; r < R; r++) {
        float* at = sums + (p * kBlockRows + r) * kPanel + v * kLanes;
        store(at, madd(floats(dots[r][p][v]), factor(splat(first[r].step)), load(at)));
      }
    };
    if (c.groups == 1) {
      each([&](long p, long v) __attribute__((always_inline)) { add(p, v, [](Vec step) { return step; }); });
    } else {
      each([&](long p, long v) __attribute__((always_inline)) { add(p, v, [scale = scales_at(c, panel + p, group, v)](Vec step) { return step * scale; }); });
    }
    if (--left == 0) group++, left = group_spans;
  }
}

void finish_rounded(const CodedArgs& a, long panel, const Tile& tile, float* sums) {
  for (long v = 0; a.coding.groups == 1 && v < 2; v++) {
    const Vec scale = scales_at(a.coding, panel, 0, v);
    for (long r = 0, row = tile.first_row; r < tile.rows; r++, row++) {
      Vec sum = load(sums + r * kPanel + v * kLanes);
      for (long i = 0, k; a.rounding.outliers && (k = outliers(a, row)[i]) >= 0; i++) {
        const Bits words = read<Bits>(codes_at(a, panel, k - k % 4) + v * sizeof(Bits));
        sum = madd(floats((Ints)(words >> (k % 4 * 8) & 255) - 128), splat(a.x.data[row * a.x.stride + k]), sum);
      }
      store(sums + r * kPanel + v * kLanes, sum * scale);
    }
  }
  finish_panel(a, panel, tile.first_row, tile.rows, sums);
}

template <long Width>
void rounded_tile(const CodedArgs& a, const Tile& tile, float* scratch) {
  const long spans = ceil_div(a.weight.depth, kInputSpan), row_tiles = ceil_div(tile.rows, kRoundedRows);
  const long ahead_step = ceil_div(kQuadBytes<Width>, row_tiles);
  for (long begin = 0; begin < spans; begin += kRunSpans) {
    const long end = lesser(begin + kRunSpans, spans);
    for (long panel = tile.first_panel, together; panel < tile.end_panel; panel += together) {
      together = panel + streams_for(tile.rows) <= tile.end_panel ? streams_for(tile.rows) : 1;
      float* sums = scratch + (panel - tile.first_panel) * kBlockRows * kPanel;
      // The panels that are next, since at these widths one is often shorter than a stream's lead should be.
      const char* ahead = codes_at(a, panel + together, begin * kInputSpan);
      for_row_tiles<kRoundedRows>(tile.rows, [&](auto height, long row, long index) {
        if (end == spans) fetch_outputs(a, panel, tile.first_row + row, height.value);
        const char* own = ahead + index * ahead_step * (end - begin) * kInputSpan / 4;
        auto run = together == 1 ? multiply_rounded<height.value, 1, Width> : multiply_rounded<height.value, streams_for(height.value), Width>;
        run(a, panel, tile.first_row + row, begin, end, sums + row * kPanel, own, ahead_step);
      });
      for (long p = 0; end == spans && p < together; p++) finish_rounded(a, panel + p, tile, sums + p * kBlockRows * kPanel);
    }
  }
}

void rounded_linear(const CodedArgs& a, long index, float* scratch) {
  (a.coding.bits == 4 ? rounded_tile<4> : rounded_tile<8>)(a, Tile(a, index), scratch);
}

}  // namespace
}  // namespace tokenloom
