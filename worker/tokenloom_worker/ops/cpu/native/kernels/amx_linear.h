// Matrix multiplication on the matrix unit, with the weights of linear.h or coded.h.
//
// Layout. The rounded activations are [halves of a block, steps, rows, 64 bytes], so that a half is one stream. As
// bfloat16 or bytes, a block is 32 rows. As 16-bit integers it is 16, with their high bytes in one half and their low bytes
// in the other. With integers, each row's `Totals` follow the last block.
//
// Order. Each output is one sum over the steps, first to last, and a scale for the whole output comes after it.
#pragma once

#include "amx_widen.h"

namespace tokenloom {
namespace {

static_assert(kStepInputs == kInputSpan && kPanel == 32);

constexpr long kKeptSteps = 20;  // of a panel; they stay in L1 while the rows pass by
constexpr long kLead = 2;        // steps that are widened ahead of their use, since the unit waits for fresh stores
constexpr long kSlots = 32;      // for widened steps
constexpr long kUnitRows = 512, kUnitPanels = 8;  // in a tile, at most
constexpr long kStreams = 4, kPage = 4096;

// How `Rows` rows and `Inputs` inputs make a step.
template <long Rows, long Inputs>
struct Form {
  static constexpr long kRows = Rows, kInputs = Inputs;

  static TL_INLINE long steps(const CodedArgs& a) { return ceil_div(a.weight.depth, Inputs); }
  static TL_INLINE long step_bytes(const CodedArgs& a) { return lesser(a.rows, kHalfRows) * kLine; }
  static TL_INLINE Strided at(const CodedArgs& a, long step, long row) {
    const long half = steps(a) * step_bytes(a);
    return {*a.workspace + row / kHalfRows * (kFullRows / Rows) * half + step * step_bytes(a) + row % kHalfRows * kLine, kLine, half};
  }
};

TL_INLINE Vec inputs_at(const float* x, long k, long depth) { return k < depth ? load_up_to(x + k, depth - k) : Vec{}; }

struct Narrowed : Form<kFullRows, kStepInputs> {
  static constexpr Operands kOperands = Operands::bfloat16;

  static void round(const CodedArgs& a, long row) {
    const float* x = a.x.data + row * a.x.stride;
    const long depth = a.weight.depth, stride = step_bytes(a);
    char* to = at(a, 0, row).data;
    for (long k = 0; k < depth; k += kInputs, to += stride) store_narrowed(to, inputs_at(x, k, depth), inputs_at(x, k + kLanes, depth));
  }
  static TL_INLINE void settle(const CodedArgs& a, long panel, long, long rows, float* sums) {
    if (a.coding.groups == 1) scale_sums(a.coding, panel, rows, sums);
  }
};

// Integers with a step for the whole row: one byte, or two as 256 * high + low. They meet 8-bit codes as those are stored.
template <long Count>
struct InBytes : Form<kFullRows / Count, 2 * kStepInputs> {
  static constexpr Operands kOperands = Operands::bytes;
  static constexpr float kLargest = Count == 2 ? 127 * 256 : 127;
  struct Totals { float step; uint32_t high, low; };  // what the codes' middle adds to each byte's sums

  static TL_INLINE Totals& totals(const CodedArgs& a, long row) { return ((Totals*)InBytes::at(a, 0, round_up(a.rows, kHalfRows)).data)[row]; }
  static void round(const CodedArgs& a, long row) {
    const float* x = a.x.data + row * a.x.stride;
    const long depth = a.weight.depth, stride = InBytes::step_bytes(a);
    Ints best = {}, highs = {}, lows = {};  // as in rounded.h
    for (long k = 0; k < depth; k += kLanes) best = larger((Ints)magnitude(load_up_to(x + k, depth - k)), best);
    const int32_t bits = max_of(best);
    const float peak = read<float>(&bits), step = (a.rounding.steps == Steps::fixed ? a.rounding.step : peak / kLargest) + peak * 0;
    const float inverse = inverse_of(step);
    Strided to = InBytes::at(a, 0, row);
    for (long k = 0; k < depth; k += InBytes::kInputs, to.data += stride) {
      TL_UNROLL for (long i = 0; i < InBytes::kInputs; i += kLanes) {
        const Vec scaled = inputs_at(x, k + i, depth) * inverse;
        const Ints value = (Ints)((Bits)((Count == 1 ? clamp(scaled, kLargest) : scaled) + kToInteger) << 16) >> 16;
        const Ints high = Count == 2 ? (value + 128) >> 8 : value;
        store_bytes(to.data + i, high), highs += high;
        if (Count == 2) store_bytes(to.data + to.half + i, value), lows += value - high * 256;
      }
    }
    totals(a, row) = {step, 128u * sum_of(highs), 128u * sum_of(lows)};
  }
  static TL_INLINE void settle(const CodedArgs& a, long panel, long row, long rows, float* sums) {
    Vec scales[2];
    both_scales(a.coding, panel, 0, scales);
    for (const Totals *own = &totals(a, row), *end = own + rows; own != end; own++, sums += kPanel) {
      TL_UNROLL for (long v = 0; v < 2; v++) {
        auto half = [&](long first, uint32_t middle) { return floats((Ints)(read<Bits>(sums + first * kPanel + v * kLanes) - middle)); };
        const Vec sum = Count == 2 ? madd(half(0, own->high), splat(256), half(kHalfRows, own->low)) : half(0, own->high);
        store(sums + v * kLanes, sum * own->step * scales[v]);
      }
    }
  }
};

void unit_round_row(const CodedArgs& a, long row) {
  const Steps steps = a.rounding.steps;
  (steps == Steps::bf16 ? Narrowed::round : steps == Steps::split ? InBytes<2>::round : InBytes<1>::round)(a, row);
}

// Walks over weights that are needed later, in several places at once, since a core reads several streams faster than one.
struct Ahead {
  const char* window;
  long stream, done = 0;  // bytes of each

  template <int Locality>
  TL_INLINE void fetch(long lines) {
    for (; lines > 0; lines -= kStreams) {
      TL_UNROLL for (long i = 0; i < kStreams; i++) __builtin_prefetch(window + i * stream + done, 0, Locality);
      if ((done += kLine) == stream) window += kStreams * stream, done = 0;
    }
  }
};

long plan_unit_linear(LinearArgs& a, long rows, long threads) {
  if (rows == 0) return 0;
  a.rows = rows;
  a.block_rows = round_up(ceil_div(rows, ceil_div(rows, kUnitRows)), kFullRows);
  const long row_blocks = ceil_div(rows, a.block_rows), deep = rows > kFullRows && a.weight.depth * a.block_rows > (1 << 19);
  // Rows that do not fit L2 are read again for each tile, so those tiles are wide.
  a.tile_panels = greater(1, lesser(kUnitPanels, row_blocks * a.weight.panels / ((deep ? 4 : 16) * threads)));
  return row_blocks * ceil_div(a.weight.panels, a.tile_panels);
}

// `widen` is null for weights that the unit takes as they are.
template <class Form, auto widen = nullptr>
__attribute__((noinline)) void multiply_on_unit(const CodedArgs& a, const Tile& tile, float* scratch) {
  constexpr bool kWidens = !__is_same(decltype(widen), decltype(nullptr));
  constexpr long kBlockSums = kFullRows * kPanel;
  const long steps = Form::steps(a), blocks = ceil_div(tile.rows, Form::kRows), stored_bytes = Form::kInputs * kPanel * a.coding.bits / 8;
  const long piece = blocks == 1 ? steps : ceil_div(steps, ceil_div(steps, kKeptSteps)), slots = blocks == 1 ? 2 * kLead : kSlots;
  const long fetched = ceil_div(stored_bytes / kLine, blocks), whole_steps = a.weight.panel_bytes / stored_bytes, x_step = Form::step_bytes(a);
  char* kept = (char*)scratch;
  float *last_sums = scratch + kSlots * kStepBytes / 4, *open_sums = last_sums + kBlockSums;
  // One block reads its tile as it is stored, and this thread's next tile is likely to follow.
  const long offset = tile.first_panel * a.weight.panel_bytes, window = kStreams * kPage;
  Ahead ahead = {(const char*)a.weight.data + (offset / window + 1) * window, kPage, offset % window / kStreams / kLine * kLine};
  // Sums that have left the unit are finished once it has been given the next block.
  struct { long panel, row, rows; } waiting = {};
  auto finish = [&] {
    if (!waiting.rows) return;
    Form::settle(a, waiting.panel, waiting.row, waiting.rows, last_sums);
    finish_panel(a, waiting.panel, waiting.row, waiting.rows, last_sums);
  };
  set_height(lesser(a.rows, kHalfRows));

  for (long begin = 0; begin < steps; begin += piece) {
    const long count = lesser(piece, steps - begin);
    const bool last = begin + count == steps;
    for (long panel = tile.first_panel; panel < tile.end_panel; panel++) {
      const char* stored = codes_at(a, panel, begin * Form::kInputs);
      const bool again = panel + 1 == tile.end_panel;
      if (blocks > 1) {
        const long next = again ? (last ? 0 : begin + count) : begin;
        ahead = {codes_at(a, again && !last ? tile.first_panel : panel + 1, next * Form::kInputs), lesser(piece, steps - next) * stored_bytes / kStreams};
      }
      auto slot = [&](long step) { return kept + (step & (slots - 1)) * kStepBytes; };
      if constexpr (kWidens)
        for (long step = 0; step < lesser(kLead, count); step++) widen(a, panel, begin + step, slot(step));
      const long in_place = kWidens ? 0 : whole_steps - begin;
      if (!kWidens && in_place < count) memcpy(slot(in_place), stored + in_place * kStepBytes, kStepBytes / 2);  // the rest meets zeros

      for (long row = 0; row < tile.rows; row += Form::kRows) {
        const long rows = lesser(Form::kRows, tile.rows - row), first_row = tile.first_row + row;
        float* sums = open_sums + ((panel - tile.first_panel) * blocks + row / Form::kRows) * kBlockSums;
        Strided x = Form::at(a, begin, first_row);
        with_block<Form::kOperands>(Form::kRows == kHalfRows ? kFullRows : rows, [&](auto block) __attribute__((always_inline)) {
          if (begin) block.resume(sums, kPanel);
          else block.clear();
          for (long step = 0; step < count; step++, x.data += x_step) {
            if (blocks == 1) ahead.fetch<3>(fetched);
            else ahead.fetch<2>(fetched);
            block.template step<Passing::rows>(x, step < in_place ? stored + step * kStepBytes : slot(step));
            if constexpr (kWidens)
              if (row == 0 && step + kLead < count) widen(a, panel, begin + step + kLead, slot(step + kLead));
            if (last && 2 * step < rows) fetch_outputs(a, panel, first_row + 2 * step, lesser(2, rows - 2 * step));
          }
          finish();
          block.save(last ? last_sums : sums, kPanel);
        });
        waiting = {panel, first_row, last ? rows : 0};
      }
    }
  }
  finish();
}

void unit_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  if (a.coding.bits == 16) return multiply_on_unit<Narrowed>(a, tile, scratch);
  if (a.rounding.steps == Steps::split) return multiply_on_unit<InBytes<2>>(a, tile, scratch);
  if (a.rounding.steps != Steps::bf16) return multiply_on_unit<InBytes<1>>(a, tile, scratch);
  if (a.coding.blocks.span_bytes) return multiply_on_unit<Narrowed, widen_block_step>(a, tile, scratch);
  with_coding(a.coding, [&](auto width, auto kind) {
    if (a.coding.groups > 1) multiply_on_unit<Narrowed, widen_step<width.value, kind.value, true>>(a, tile, scratch);
    else multiply_on_unit<Narrowed, widen_step<width.value, kind.value, false>>(a, tile, scratch);
  });
}

}  // namespace
}  // namespace tokenloom
