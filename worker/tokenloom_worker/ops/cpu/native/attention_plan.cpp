// Divides the tiles of an attention that would keep the other threads waiting.
#include "attention_plan.h"

#include <algorithm>
#include <utility>

namespace tokenloom {
namespace {

constexpr long kTilesPerThread = 3;
constexpr long kReadRows = 3;  // reading a key takes as long as so many rows' arithmetic on it
constexpr long kPartFloatsPerThread = 1 << 20;

long ceil_div(long a, long b) { return (a + b - 1) / b; }

AttentionTile with_keys(AttentionTile tile, long window) {
  tile.first_key = std::max(0L, tile.first_key_count - window) / kKeySpan * kKeySpan;
  tile.end_key = std::max(tile.first_key_count + tile.tokens - 1, tile.open_count);
  tile.parts = -1;
  return tile;
}

long work_of(const AttentionTile& tile) { return (tile.end_key - tile.first_key) * (tile.tokens * tile.heads + kReadRows); }

}  // namespace

long AttentionPlan::divide(const AttentionArgs& a, long threads) {
  tiles.clear(), merges.clear();
  long work = 0, floats = 0;
  for (AttentionTile& whole : wholes) work += work_of(whole = with_keys(whole, a.window));
  for (const AttentionTile& whole : wholes) {
    const long wanted = threads == 1 ? 1 : ceil_div(work_of(whole), ceil_div(work, kTilesPerThread * threads));
    // Cutting by tokens reads the keys again, so it is for many rows or few keys.
    const long fewest_rows = whole.end_key - whole.first_key < 2 * kKeySegment ? kMaxTileRows / 2 : 2 * kMaxTileRows;
    const long tokens = ceil_div(whole.tokens, std::clamp(whole.tokens * whole.heads / fewest_rows, 1L, wanted));
    // Few rows wait for memory. A block's heads lie side by side, and the CPU reads ahead into the next one, so a
    // thread takes one segment of every head before it goes on.
    const bool by_segment = a.cache.heads > 1 && whole.tokens * whole.heads <= kMaxTileRows && whole.end_key - whole.first_key >= 2 * kKeySegment;
    const long pieces = by_segment ? whole.end_key : ceil_div(wanted, ceil_div(whole.tokens, tokens));
    for (long t = 0; t < whole.tokens; t += tokens) {
      AttentionTile tile = whole;
      tile.first_row += t, tile.first_key_count += t, tile.tokens = std::min(tokens, whole.tokens - t);
      tile = with_keys(tile, a.window);
      const long first = tile.first_key / kKeySegment, segments = ceil_div(tile.end_key, kKeySegment) - first;
      const long each = tile.tokens * tile.heads * part_floats(a.cache.head_size);
      if (pieces == 1 || segments == 1 || floats + segments * each > kPartFloatsPerThread * std::max(threads, 4L)) {
        tiles.push_back(tile);
        continue;
      }
      tile.parts = floats, floats += segments * each;
      merges.push_back(tile);
      for (long done = 0, step = ceil_div(segments, pieces); done < segments; done += step) {
        AttentionTile& piece = tiles.emplace_back(tile);
        piece.first_key = std::max(tile.first_key, (first + done) * kKeySegment);
        piece.end_key = std::min(tile.end_key, (first + done + step) * kKeySegment);
        piece.parts += done * each;
      }
    }
  }
  if (floats) std::ranges::stable_sort(tiles, {}, [](const AttentionTile& tile) { return std::pair(tile.first_row, tile.first_key); });
  return floats;
}

}  // namespace tokenloom
