// Adds a slot's adapter to some consecutive rows, and the activation that had to wait for it.
//
// Layout. See ops/adapters.py. A tile makes h in its scratch, so a site costs one barrier.
//
// Order. Each element of h, and of its product with UP, is one chain of multiply-adds over the
// inputs, first to last, from zero. That product is added to the scaled y, and then the shift.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

constexpr long kPanelVectors = kAdapterPanel / kLanes;
constexpr long kAdapterSums = 2 * kTileRows;  // vectors that stay in registers
constexpr long kAdapterTileRows = kAdapterSums / kPanelVectors < 6 ? kAdapterSums / kPanelVectors : 6;

// Some rows of x, times some neighbouring panels of one matrix. The products replace `out`, or are added to it.
template <class T>
struct Thin {
  const float* x;
  long stride, depth;
  const T* panel;
  float* out;
  long out_stride, width;
  bool adds;
};

template <long R, long P, class T>
TL_INLINE void multiply_thin(const Thin<T>& job, const T* panel, float* out) {
  Vec sums[R][P * kPanelVectors] = {};
  const long panel_size = job.depth * kAdapterPanel;
  for (long k = 0; k < job.depth; k++) {
    TL_UNROLL for (long p = 0; p < P; p++) {
      const T* at = panel + p * panel_size + k * kAdapterPanel;
      __builtin_prefetch((const char*)at + 2048, 0, 2);
      Vec weights[kPanelVectors];  // held across the rows: holding the rows' inputs instead spills a tall tile's sums
      TL_UNROLL for (long v = 0; v < kPanelVectors; v++) weights[v] = load(at + v * kLanes);
      TL_UNROLL for (long r = 0; r < R; r++) {
        const Vec input = splat(job.x[r * job.stride + k]);
        TL_UNROLL for (long v = 0; v < kPanelVectors; v++) accumulate(sums[r][p * kPanelVectors + v], input, weights[v]);
      }
    }
  }
  TL_UNROLL for (long r = 0; r < R; r++) {
    TL_UNROLL for (long v = 0; v < P * kPanelVectors; v++) {
      float* to = out + r * job.out_stride + v * kLanes;
      store(to, job.adds ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// Takes P panels at a time, while there are so many. Returns the first column that it left.
template <long R, long P, class T>
__attribute__((noinline)) long multiply_panels(const Thin<T> job, long column) {
  for (; column + P * kAdapterPanel <= job.width; column += P * kAdapterPanel)
    multiply_thin<R, P>(job, job.panel + column * job.depth, job.out + column);
  if constexpr (P > 1) return column + kAdapterPanel <= job.width ? multiply_panels<R, P - 1>(job, column) : column;
  return column;
}

// The last columns, which fill no panel, go through a whole one.
template <long R, class T>
void multiply_rest(const Thin<T>& job, long column) {
  float products[R][kAdapterPanel];
  multiply_panels<R, 1, T>({job.x, job.stride, job.depth, job.panel + column * job.depth, products[0], kAdapterPanel, kAdapterPanel, false}, 0);
  for (long r = 0; r < R; r++) {
    float* to = job.out + r * job.out_stride + column;
    for (long i = 0; i < job.width - column; i++) to[i] = job.adds ? to[i] + products[r][i] : products[r][i];
  }
}

template <class T>
void multiply_rows(const Thin<T>& all, long rows) {
  for_row_tiles<kAdapterTileRows>(rows, [&](auto height, long row, long) {
    // Few rows take several panels, or their chains would wait for each other.
    constexpr long kFit = kAdapterSums / (height.value * kPanelVectors), kTogether = kFit < 3 ? kFit : 3;
    Thin<T> job = all;
    job.x += row * job.stride, job.out += row * job.out_stride;
    if (const long column = multiply_panels<height.value, kTogether>(job, 0); column < job.width) multiply_rest<height.value>(job, column);
  });
}

// The same for one row that is 1 at `id`.
template <class T>
void look_up(const Thin<T>& job, long id) {
  for (long i = 0; i < job.width; i += kLanes)
    store_up_to(job.out + i, load(job.panel + (i / kAdapterPanel * job.depth + id) * kAdapterPanel + i % kAdapterPanel), job.width - i);
}

template <class T>
void adapt_rows(const AdaptArgs& a, const AdaptTile& tile, long first_row, long rows, float* h) {
  const AdapterEntry& entry = *tile.entry;
  float* y = a.y.data + first_row * a.y.stride;
  auto stored = [&](long offset) { return a.pool + ((long)entry.base + offset) * kAdapterLine; };
  auto times_x = [&](const T* panel, float* out, long out_stride, long width) {
    const Thin<T> job = {a.x.data ? a.x.data + first_row * a.x.stride : nullptr, a.x.stride, entry.inputs, panel, out, out_stride, width, false};
    if (a.ids) look_up(job, a.ids[first_row] - a.first);
    else multiply_rows(job, rows);
  };
  auto with_vector = [&](long offset, auto combine) {
    const float* vector = (const float*)stored(offset);
    for (float* row = y; offset && row < y + rows * a.y.stride; row += a.y.stride)
      for (long i = tile.first_column; i < tile.end_column; i++) row[i] = combine(row[i], vector[i]);
  };

  with_vector(entry.scale, [](float value, float scale) { return value * scale; });
  bool has_h = false;
  for (long p = 0, start = 0; p < kAdapterParts; start += a.widths[p++]) {
    const auto [up, first_inner, rank] = entry.parts[p];
    const long first = greater(tile.first_column, start), width = lesser(tile.end_column, start + a.widths[p]) - first;
    if (!up || width <= 0) continue;
    if (first_inner < 0) {
      times_x((const T*)stored(up) + (first - start) * entry.inputs, y + first, a.y.stride, width);
      continue;
    }
    if (!has_h) times_x((const T*)stored(entry.down), h, entry.inner, entry.inner);
    has_h = true;
    multiply_rows<T>({h + first_inner, entry.inner, rank, (const T*)stored(up) + (first - start) * rank, y + first, a.y.stride, width, true}, rows);
  }
  with_vector(entry.shift, [](float value, float shift) { return value + shift; });
}

void adapt(const AdaptArgs& a, const AdaptTile& tile, float* scratch) {
  with_type(a.dtype, [&](auto type) {
    if (!a.ids) return adapt_rows<decltype(type)>(a, tile, tile.first_row, tile.rows, scratch);
    for (long row = tile.first_row; row < tile.first_row + tile.rows; row++)
      if (const long id = (long)a.ids[row] - a.first; id >= 0 && id < tile.entry->inputs) adapt_rows<decltype(type)>(a, tile, row, 1, scratch);
  });
}

// As the end of `linear` does it, so that a row without an adapter gets the bits that it would get there.
void activate_row(const ActivateArgs& a, long row) {
  const float* y = a.y.data + row * a.y.stride;
  for (long i = 0; i < a.width; i += kLanes) {
    const Vec value = activate(a.activation, load_up_to(y + i, a.width - i));
    store_up_to(a.out.data + row * a.out.stride + i, a.gated ? value * gated_operand(a.activation, load_up_to(y + a.width + i, a.width - i)) : value, a.width - i);
  }
}

}  // namespace
}  // namespace tokenloom
