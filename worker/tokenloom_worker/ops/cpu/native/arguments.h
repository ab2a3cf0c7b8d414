// What the files that add ops to a program share: checks of arguments, and facts that follow from them.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "program.h"

namespace tokenloom {

constexpr long kEntryWords = sizeof(AdapterEntry) / sizeof(int32_t);

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline long in_range(long value, long low, long high, const char* name) {
  if (value < low || value > high)
    throw std::out_of_range(std::string(name) + " is " + std::to_string(value) + ", outside " + std::to_string(low) +
                            " to " + std::to_string(high));
  return value;
}

inline void all_below(const int32_t* indices, long count, long limit, const char* name) {
  for (long i = 0; i < count; i++) in_range(indices[i], 0, limit - 1, name);
}

// Whether the entry changes anything. `depth` is that of x: 0 if there is none, and -1 for ids.
inline bool check_entry(const AdapterEntry& entry, const AdaptArgs& a, long depth, long pool_lines) {
  const long item = a.dtype == DType::f32 ? 4 : 2, line = 4 * kAdapterLine;
  bool changes = false;
  auto lies_in_pool = [&](long offset, long outputs, long inputs, long size) {
    changes = true;
    const long bytes = (outputs + kAdapterPanel - 1) / kAdapterPanel * kAdapterPanel * size * in_range(inputs, 1, 1 << 24, "an adapter's inputs");
    in_range(entry.base + offset, 0, pool_lines - (bytes + line - 1) / line, "an adapter's offset");
  };
  auto reads_x = [&] { require(depth < 0 || entry.inputs == depth, "an adapter's inputs differ from the site's"); };
  for (const long offset : {entry.scale, entry.shift})
    if (offset) lies_in_pool(offset, a.widths[0] + a.widths[1] + a.widths[2], 1, 4);
  if (entry.down) {
    reads_x();
    lies_in_pool(entry.down, in_range(entry.inner, 1, kScratchFloats / kAdapterRows, "an adapter's ranks"), entry.inputs, item);
  }
  for (long p = 0; p < kAdapterParts; p++) {
    const auto [up, start, rank] = entry.parts[p];
    if (!up) continue;
    if (start < 0) reads_x();
    else in_range(rank, 1, entry.down ? (long)entry.inner - start : 0, "an adapter's rank");
    lies_in_pool(up, a.widths[p], start < 0 ? entry.inputs : rank, item);
  }
  return changes;
}

inline float* row_of(Rows rows, long row) { return rows.data + row * rows.stride; }

inline long bytes_beside(const CodedWeight& weight) {
  auto bytes = [](const auto& array) { return array ? (long)array->nbytes() : 0; };
  if (const auto* blocks = std::get_if<BlockArrays>(&weight.scales)) return bytes(blocks->super_scales) + bytes(blocks->super_mins);
  return bytes(std::get_if<Array>(&weight.scales)) + bytes(weight.zeros);
}

// What the rounded activations of so many rows take, at most.
inline long workspace_bytes(const CodedArgs& a, long rows) {
  const long depth = a.weight.depth;
  const long span_bytes = a.coding.blocks.span_bytes ? 2 * sizeof(RoundedStrip<int16_t>) : sizeof(RoundedSpan<int16_t>);
  const long row_bytes = (depth / kInputSpan + 2) * span_bytes + (a.rounding.outliers ? 4 * (depth + 1) : 0);
  return (rows + std::max(kMaxTileRows, UnitKernels::kHalfRows)) * row_bytes;
}

inline void remap_row(const RemapArgs& a, const float* from, float* to) {
  for (long i = 0; i < a.width; i++) to[i] = (from[a.order[i]] + a.shift[i]) * a.factor[i];
}

}  // namespace tokenloom
