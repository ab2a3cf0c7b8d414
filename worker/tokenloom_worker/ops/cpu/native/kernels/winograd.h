// Many rows of 16-bit inputs times 8- or 16-bit codes on AVX2, with half of the multiplications (Winograd, 1968):
//
//     x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//
// That takes as many instructions as rounded.h does, but more of them are additions, for which a core has more ports.
// The last two terms belong to a row or an output alone, so each is summed once for a run.
//
// Layout and order are those of rounded.h with a step for each run. An input plus a level fits 16 bits (`kLargestWord`),
// so a run's sum is exact, and has the same bits as there.
#pragma once

#include "rounded.h"

namespace tokenloom {
namespace {

constexpr long kWinogradRows = 4;        // in a register tile
constexpr long kLeastWinogradRows = 16;  // fewer do not repay the pass over the levels
constexpr long kQuadsInSpan = kInputSpan / 4;
constexpr long kPieceRuns = 2;  // they stay in L1 while the inputs pass by

// Some runs of a panel.
struct Piece {
  long begin, end;  // spans
  const Pairs* levels;
  Bits pair_products[kPieceRuns][2];  // w0 * w1, summed over each run
  const char* ahead;                  // as in `Product`, with a step for each eight inputs
  long ahead_step;
};

// 8-bit codes are widened into `kept`.
template <class Dot>
TL_INLINE void read_piece(Piece& piece, const char* codes, Pairs* kept) {
  piece.levels = Dot::kWidth == 16 ? (const Pairs*)codes : kept;
  for (long span = piece.begin, run = 0; span < piece.end; run++) {
    Bits sums[2] = {};
    for (const long end = lesser(span + kSpansInRun, piece.end); span < end; span++) {
      TL_UNROLL for (long quad = 0; quad < kQuadsInSpan; quad++, codes += kQuadBytes<Dot::kWidth>, kept++) {
        TL_UNROLL for (long v = 0; v < 2; v++) {
          auto levels = [&](long part) { return Dot::decode(read<Bits>(codes + (Dot::kWidth == 16 ? 2 * part + v : v) * sizeof(Bits)), v, part); };
          const Ints first = levels(0), second = levels(1);
          if (Dot::kWidth != 16) kept->of[0][v] = first, kept->of[1][v] = second;
          sums[v] += (Bits)_mm256_madd_epi16((Wide)first, (Wide)second);
        }
      }
    }
    piece.pair_products[run][0] = sums[0], piece.pair_products[run][1] = sums[1];
  }
}

// sums[v] += (first + levels[1][v]) * (second + levels[0][v]), for both halves of each word. It is written out, as in dots.h.
TL_INLINE void add_crossed(Bits (&sums)[2], const Pairs& levels, Ints first, Ints second) {
  Bits sum0 = sums[0], sum1 = sums[1], left, right;
  asm volatile("vpaddw %8, %2, %4\n vpaddw %9, %2, %2\n vpaddw %6, %3, %5\n vpaddw %7, %3, %3\n"
               "vpmaddwd %4, %5, %4\n vpmaddwd %2, %3, %2\n vpaddd %4, %0, %0\n vpaddd %2, %1, %1"
               : "+x"(sum0), "+x"(sum1), "+x"(first), "+x"(second), "=&x"(left), "=&x"(right)
               : "x"(levels.of[0][0]), "x"(levels.of[0][1]), "x"(levels.of[1][0]), "x"(levels.of[1][1]));
  sums[0] = sum0, sums[1] = sum1;
}

// Adds a piece times rows `row` to `end`, R at a time, to their sums.
template <long R>
__attribute__((noinline)) void multiply_piece(const CodedArgs& a, Piece& piece, long row, long end, float* sums) {
  const char* ahead = piece.ahead;
  const long ahead_step = piece.ahead_step;
  for (; row < end; row += R, sums += R * kPanel) {
    // The records lie in sixes, so each two rows have a pointer of their own.
    const PairSpan* x[2] = {rounded<PairSpan>(a, piece.begin, row), rounded<PairSpan>(a, piece.begin, row + 2)};
    const Pairs* levels = piece.levels;
    for (long span = piece.begin, run = 0; span < piece.end; span += kSpansInRun, run++) {
      const PairSpan* first[2] = {x[0], x[1]};
      Bits dots[R][2];
      TL_UNROLL for (long r = 0; r < R; r++) {
        const Bits opening = (Bits)splat_word(&first[r / 2][r % 2].opening) - (Bits)splat_word(&first[r / 2][r % 2].total);
        TL_UNROLL for (long v = 0; v < 2; v++) dots[r][v] = opening - piece.pair_products[run][v];
      }
      for (const Pairs* last = levels + lesser(kSpansInRun, piece.end - span) * kQuadsInSpan; levels != last; x[0] += kTileRows, x[1] += kTileRows) {
        TL_UNROLL for (long quad = 0; quad < kQuadsInSpan; quad++, levels++) {
          if (quad % 2 == 0) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
          const Pairs held = {{{levels->of[0][0], levels->of[0][1]}, {levels->of[1][0], levels->of[1][1]}}};  // GCC copies a whole one through the stack
          TL_UNROLL for (long r = 0; r < R; r++) {
            const int16_t* inputs = x[r / 2][r % 2].values + 4 * quad;
            add_crossed(dots[r], held, splat_word(inputs), splat_word(inputs + 2));
          }
        }
      }
      asm volatile("" : "+r"(sums));  // or GCC holds them from run to run, on the stack
      TL_UNROLL for (long r = 0; r < R; r++) {
        TL_UNROLL for (long v = 0; v < 2; v++) {
          float* at = sums + r * kPanel + v * kLanes;
          store(at, madd(floats((Ints)dots[r][v]), splat(first[r / 2][r % 2].step), load(at)));
        }
      }
    }
  }
  piece.ahead = ahead;
}

template <class Dot>
void winograd_tile(const CodedArgs& a, const Tile& tile, float* scratch) {
  Pairs* kept = (Pairs*)(scratch + kTilePanels * kBlockRows * kPanel);
  const long spans = ceil_div(a.weight.depth, kInputSpan), rest = tile.rows % kWinogradRows;
  const long end_row = tile.first_row + tile.rows;
  Piece piece;
  piece.ahead_step = ceil_div(2 * kQuadBytes<Dot::kWidth>, ceil_div(tile.rows, kWinogradRows));
  for (piece.begin = 0; piece.begin < spans; piece.begin = piece.end) {
    piece.end = lesser(piece.begin + kPieceRuns * kSpansInRun, spans);
    const long k = piece.begin * kInputSpan;
    for (long panel = tile.first_panel; panel < tile.end_panel; panel++) {
      float* sums = tile.sums(scratch, panel);
      piece.ahead = panel + 1 < tile.end_panel ? codes_at(a, panel + 1, k)
                    : piece.end < spans        ? codes_at(a, tile.first_panel, piece.end * kInputSpan)
                                               : codes_at(a, tile.end_panel, 0);
      if (k == 0) memset(sums, 0, tile.rows * kPanel * sizeof(float));
      read_piece<Dot>(piece, codes_at(a, panel, k), kept);
      if (piece.end == spans) fetch_outputs(a, panel, tile.first_row, tile.rows);
      multiply_piece<kWinogradRows>(a, piece, tile.first_row, end_row - rest, sums);
      with_count<kWinogradRows - 1>(rest, [&](auto height) { multiply_piece<height.value>(a, piece, end_row - rest, end_row, sums + (tile.rows - rest) * kPanel); });
      if (piece.end == spans) finish_rounded(a, panel, tile, sums);
    }
  }
}

// In place of `rounded_linear`, to which it leaves few rows and other roundings.
void winograd_linear(const CodedArgs& a, long index, float* scratch) {
  const Tile tile(a, index);
  if (a.rounding.steps != Steps::run || tile.rows < kLeastWinogradRows) return rounded_linear(a, index, scratch);
  (a.coding.bits == 16 ? winograd_tile<WordDot> : winograd_tile<PairDot>)(a, tile, scratch);
}

}  // namespace
}  // namespace tokenloom
