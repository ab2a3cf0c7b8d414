// Matrix multiplication on packed weights, with bias, activation, gate and residual fused in.
//
// Layout. The weight is cut into panels of two vectors of outputs. A float32 or float16 panel is
// [depth, 2 * kLanes]. A bfloat16 panel is [depth / 2, 2 * kLanes, 2]: a word holds two consecutive
// inputs of one output, so one shift and one mask widen it. Depth is padded to an even number. In a
// gated weight the first vector of each panel is the gate and the second is what it multiplies.
//
// Order. Each output is one chain of multiply-adds over the inputs, first to last, from zero; then
// come bias, activation and residual. Tiles only decide which chains run side by side.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

constexpr long kPanel = 2 * kLanes;
constexpr long kBlockDepth = 768;  // a panel's share of this many inputs stays in L1 or close to it
constexpr long kBlockRows = 96;    // and so many rows of them stay in L2
constexpr long kTilePanels = 8;
constexpr long kStreamAhead = 2048;  // bytes

// Input 2 * pair + odd, for the outputs in one vector of a panel.
template <class T>
TL_INLINE Vec weights_at(const T* panel, long pair, long odd, long vector) {
  return load(panel + (2 * pair + odd) * kPanel + vector * kLanes);
}

TL_INLINE Vec weights_at(const BF16* panel, long pair, long odd, long vector) {
  const Bits words = read<Bits>(panel + 2 * (pair * kPanel + vector * kLanes));
  return (Vec)(odd ? words & 0xffff0000 : words << 16);
}

// One register tile's work: `depth` inputs of some rows, times one panel of each stream.
template <class Weight>
struct Product {
  const float* x;
  long stride;
  const Weight* panel;
  long panel_stride, depth;
  float* sums;  // [panels, kBlockRows, kPanel]
  bool fresh;   // the sums start from zero
  // Walks over weights that are needed later, so that memory works while the arithmetic does.
  const char* ahead;
  long ahead_step;
};

template <long R, long P>
struct Sums {
  Vec of[R][P][2];

  template <class Visit>
  TL_INLINE void each(float* sums, Visit visit) {
    TL_UNROLL for (long r = 0; r < R; r++)
      TL_UNROLL for (long p = 0; p < P; p++)
        TL_UNROLL for (long v = 0; v < 2; v++) visit(of[r][p][v], sums + (p * kBlockRows + r) * kPanel + v * kLanes);
  }
  TL_INLINE Sums(float* sums, bool fresh) { each(sums, [=](Vec& sum, float* at) { sum = fresh ? Vec{} : load(at); }); }
  TL_INLINE void save(float* sums) { each(sums, [](Vec& sum, float* at) { store(at, sum); }); }
};

template <long P, class Weight>
TL_INLINE void fetch_ahead(Product<Weight>& job) {
  TL_UNROLL for (long p = 0; p < P; p++)
    TL_UNROLL for (long line = 0; line < 2 * kPanel * (long)sizeof(Weight); line += 64)
      __builtin_prefetch(job.ahead + p * job.panel_stride * sizeof(Weight) + line, 0, 2);
  job.ahead += job.ahead_step;
}

template <long R, long P, class Weight>
__attribute__((noinline)) void multiply(Product<Weight> job) {
  Sums<R, P> sums(job.sums, job.fresh);
  constexpr long kBases = (R + 2) / 3;  // a base register and the stride address three rows
  const float* x[kBases];
  TL_UNROLL for (long b = 0; b < kBases; b++) x[b] = job.x + 3 * b * job.stride;
  const Weight* panel = job.panel;

  auto add_input = [&](long odd) __attribute__((always_inline)) {
    // Hiding the pointers makes GCC load and address afresh, where it would keep values it has no registers for.
    asm volatile("" : "+r"(panel));
    TL_UNROLL for (long b = 0; b < kBases; b++) asm volatile("" : "+r"(x[b]));
    TL_UNROLL for (long p = 0; p < P; p++) {
      const Weight* own = panel + p * job.panel_stride;
      const Vec low = weights_at(own, 0, odd, 0), high = weights_at(own, 0, odd, 1);
      TL_UNROLL for (long r = 0; r < R; r++) {
        const Vec input = splat(x[r / 3][r % 3 * job.stride + odd]);
        accumulate(sums.of[r][p][0], input, low);
        accumulate(sums.of[r][p][1], input, high);
      }
    }
  };
  for (const Weight* end = panel + job.depth / 2 * 2 * kPanel; panel != end; panel += 2 * kPanel) {
    fetch_ahead<P>(job);
    add_input(0);
    add_input(1);
    TL_UNROLL for (long b = 0; b < kBases; b++) x[b] += 2;
  }
  if (job.depth % 2) add_input(0);
  sums.save(job.sums);
}

// Each step is a loop of its own over the rows, so that the long chains of the activation overlap.
void finish_panel(const LinearArgs& a, long panel, long first_row, long rows, float* sums) {
  auto each = [&](long vector, auto change) __attribute__((always_inline)) {
    for (float* at = sums + vector * kLanes; at < sums + rows * kPanel; at += kPanel) store(at, change(load(at), at));
  };
  const long vectors = a.gated ? 1 : 2;  // of outputs
  for (long v = 0; a.bias && v < 2; v++)
    each(v, [bias = load(a.bias + panel * kPanel + v * kLanes)](Vec sum, float*) { return sum + bias; });
  if (a.gated && a.activation == Activation::silu) {  // the usual case, with its constants in registers
    each(0, [](Vec gate, float* at) { return activate(Activation::silu, gate) * load(at + kLanes); });
  } else {
    for (long v = 0; a.activation != Activation::none && v < vectors; v++)
      each(v, [activation = a.activation](Vec sum, float*) { return activate(activation, sum); });
    if (a.gated) each(0, [activation = a.activation](Vec gate, float* at) { return gate * gated_operand(activation, load(at + kLanes)); });
  }

  const long column = panel * vectors * kLanes, width = lesser(vectors * kLanes, a.width - column);
  const Rows residual = a.residual, out = a.out;
  auto write = [&](long count) __attribute__((always_inline)) {
    for (long row = first_row; row < first_row + rows; row++, sums += kPanel) {
      for (long i = 0; i < count; i += kLanes) {
        Vec value = load(sums + i);
        if (residual.data) value += load_up_to(residual.data + row * residual.stride + column + i, count - i);
        store_up_to(out.data + row * out.stride + column + i, value, count - i);
      }
    }
  };
  if (width == kPanel) write(kPanel);
  else if (width == kLanes) write(kLanes);
  else write(width);
}

// Rows of the output are far apart and often in another core's cache. This hides the wait behind a register tile.
TL_INLINE void fetch_outputs(const LinearArgs& a, long panel, long first_row, long rows) {
  const long width = a.gated ? kLanes : kPanel;
  for (long row = first_row; row < first_row + rows; row++) {
    for (long column = panel * width; column < (panel + 1) * width; column += 16) {
      __builtin_prefetch(a.out.data + row * a.out.stride + column, 1);
      if (a.residual.data) __builtin_prefetch(a.residual.data + row * a.residual.stride + column);
    }
  }
}

// With so few rows the time goes to reading the weights, and a core reads several streams faster than one.
// Their sums get two thirds of a full register tile, since each stream has operands of its own.
constexpr long streams_for(long rows) { return 6 * rows <= kTileRows ? 4 : 3 * rows <= kTileRows ? 2 : 1; }

// The panels are cut into equal streams, and a tile takes `tile_panels` from the same place in each. So a thread's next
// tile goes on where this one stopped. Each panel that is left over after the last stream is a tile of its own.
TL_INLINE long stream_tiles(const LinearArgs& a) { return ceil_div(a.weight.panels / a.streams, a.tile_panels); }
TL_INLINE long tiles_across(const LinearArgs& a) { return stream_tiles(a) + a.weight.panels % a.streams; }

long plan_streams(LinearArgs& a, long rows, long threads, long streams) {
  if (rows == 0) return 0;
  a.rows = rows;
  a.block_rows = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
  a.streams = a.weight.panels < threads * streams ? 1 : streams;
  // Many tiles for each thread, so that the last one to finish keeps the others waiting only briefly.
  const long row_blocks = ceil_div(rows, a.block_rows), wanted = row_blocks * a.weight.panels / (16 * threads);
  a.tile_panels = greater(1, lesser(kTilePanels, wanted) / a.streams);
  if (a.weight.panels < threads * a.tile_panels * a.streams) a.tile_panels = 1;
  return row_blocks * tiles_across(a);
}

long plan_linear(LinearArgs& a, long rows, long threads) { return plan_streams(a, rows, threads, streams_for(rows)); }

struct Tile {
  long first_row, rows;
  long first_panel, end_panel;  // in the first stream
  long streams, apart;          // the second stream starts so many panels after the first

  TL_INLINE Tile(const LinearArgs& a, long index) : streams(a.streams), apart(a.weight.panels / a.streams) {
    const long column = index % tiles_across(a), extra = column - stream_tiles(a);
    first_row = index / tiles_across(a) * a.block_rows, rows = lesser(a.block_rows, a.rows - first_row);
    first_panel = column * a.tile_panels, end_panel = lesser(first_panel + a.tile_panels, apart);
    if (extra >= 0) first_panel = streams * apart + extra, end_panel = first_panel + 1, streams = 1;
  }
  // Where a panel's sums wait. Those of the other streams follow.
  TL_INLINE float* sums(float* scratch, long panel) const { return scratch + (panel - first_panel) * streams * kBlockRows * kPanel; }
};

template <class T>
void linear_tile(const LinearArgs& a, long tile, float* scratch) {
  const PackedMatrix& w = a.weight;
  const Tile own(a, tile);
  const long first_row = own.first_row, rows = own.rows, first_panel = own.first_panel, end_panel = own.end_panel;
  const long panel_stride = w.panel_bytes / sizeof(T);
  const long row_tiles = ceil_div(rows, kTileRows), ahead_step = ceil_div(2 * kPanel * sizeof(T), row_tiles);
  // One register tile reads each weight once, so it takes whole panels in the order they are stored.
  const bool streaming = row_tiles == 1;
  const long block_depth = streaming ? w.depth : round_up(ceil_div(w.depth, ceil_div(w.depth, kBlockDepth)), 2);
  auto weights = [&](long panel, long k) { return (const T*)w.data + panel * panel_stride + k * kPanel; };

  for (long k = 0; k < w.depth; k += block_depth) {
    const long depth = lesser(block_depth, w.depth - k);
    const bool last = k + depth == w.depth;
    const long stride = a.x.stride;
    const float* x = a.x.data + first_row * stride + k;
    for (long panel = first_panel; panel < end_panel; panel++) {
      float* sums = own.sums(scratch, panel);
      const T* next = panel + 1 < end_panel ? weights(panel + 1, k)
                      : last                ? weights(end_panel, 0)
                                            : weights(first_panel, k + depth);
      const char* ahead = streaming ? (const char*)weights(panel, k) + kStreamAhead / own.streams : (const char*)next;
      for_row_tiles(rows, [&](auto height, long row, long index) {
        if (last) fetch_outputs(a, panel, first_row + row, height.value);
        const Product<T> job = {x + row * stride, stride, weights(panel, k), own.apart * panel_stride, depth, sums + row * kPanel,
                             k == 0, ahead + index * ahead_step * (depth / 2), ahead_step};
        if (own.streams == 1) multiply<height.value, 1>(job);
        else multiply<height.value, streams_for(height.value)>(job);
      });
      for (long p = 0; last && p < own.streams; p++) finish_panel(a, panel + p * own.apart, first_row, rows, sums + p * kBlockRows * kPanel);
    }
  }
}

void linear(const LinearArgs& a, long tile, float* scratch) {
  with_type(a.weight.dtype, [&](auto type) { linear_tile<decltype(type)>(a, tile, scratch); });
}

// Reads one output's weights back out of its panel, so that a tied head and embedding are one copy.
void embed(const EmbedArgs& a, long row) {
  with_type(a.table.dtype, [&](auto type) {
    const long id = a.ids[row], column = id % kPanel;
    const auto* panel = (const decltype(type)*)((const char*)a.table.data + id / kPanel * a.table.panel_bytes);
    for (long k = 0; k < a.table.depth; k++) {
      const float value = weights_at(panel, k / 2, k % 2, column / kLanes)[column % kLanes];
      a.out.data[row * a.out.stride + k] = a.residual.data ? value + a.residual.data[row * a.residual.stride + k] : value;
    }
  });
}

}  // namespace
}  // namespace tokenloom
