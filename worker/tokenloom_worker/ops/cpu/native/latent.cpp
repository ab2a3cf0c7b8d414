// The ops around latent attention: a matrix for each head, and the rotation that fills a latent cache.
//
// Each head's matrix is an ordinary packed one, and its columns of x are the input of the dense kernels. So a row gets
// their arithmetic, in their order.
#include <algorithm>

#include "arguments.h"

namespace tokenloom {
namespace {

constexpr long kTilesPerThread = 16;

// One call's matrices. In the workspace each head has its rounded inputs, and then its remapped ones.
struct Heads {
  std::vector<CodedArgs> matrices;
  std::vector<RemapArgs> remaps;  // for all heads, or empty
  Workspace* workspace;

  // Of this run.
  long rounded_bytes = 0, head_bytes = 0, tiles_each = 0, tiles = 0;
  std::vector<std::pair<long, AdaptTile>> adapt_tiles = {};  // with their heads

  // `start` gets the head's part of the workspace, and must outlive the result.
  CodedArgs args(long head, char*& start) const {
    CodedArgs a = matrices[head];
    start = workspace->start + head * head_bytes, a.workspace = &start;
    if (!remaps.empty()) a.x = {(float*)(start + rounded_bytes), a.weight.depth};
    return a;
  }
};

Rows columns_from(Rows rows, long first) { return {rows.data + first, rows.stride}; }

}  // namespace

void Program::linear_heads(Count rows, Matrix x, ExpertGroup group, long inputs, std::optional<Indices> slots, std::optional<AdapterSite> site,
                           Matrix out) {
  const long capacity = x.shape(0), count = group.matrices.size(), width = group.width, threads = machine_->pool.threads();
  require(count > 0 && x.shape(1) % count == 0 && !group.gated, "x must have the same columns for each head, whose matrices are not gated");
  const long head_size = x.shape(1) / count;
  const Rows from = rows_of(x, count * head_size, capacity, "x"), to = rows_of(out, count * width, capacity, "out");
  auto heads = std::make_shared<Heads>(Heads{{}, {}, &machine_->workspace});
  group_args(group, in_range(inputs, 1, head_size, "a head's inputs"), Activation::none, heads->matrices, heads->remaps);
  for (long head = 0; head < count; head++)
    heads->matrices[head].x = columns_from(from, head * head_size), heads->matrices[head].out = columns_from(to, head * width);

  const MatmulKernels kernels = matmul_kernels(heads->matrices[0]);
  if (kernels.round_row || !heads->remaps.empty()) {
    auto reserve = [=](long used) {
      heads->rounded_bytes = kernels.round_row ? (workspace_bytes(heads->matrices[0], used) + 63) / 64 * 64 : 0;
      heads->head_bytes = heads->rounded_bytes + (heads->remaps.empty() ? 0 : (used * group.depth + 15) / 16 * 64);
      heads->workspace->reserve(count * heads->head_bytes);
    };
    add_by_row("round for heads", rows, capacity, reserve, [=](long row) {
      for (long head = 0; head < count; head++) {
        char* start;
        const CodedArgs a = heads->args(head, start);
        if (!heads->remaps.empty()) remap_row(heads->remaps[head], row_of(heads->matrices[head].x, row), row_of(a.x, row));
        if (kernels.round_row) kernels.round_row(a, row);
      }
    });
  }
  auto plan = [=] {
    const long used = in_range(rows->value, 0, capacity, "the row count");
    for (CodedArgs& a : heads->matrices) heads->tiles_each = kernels.plan(a, used, (threads - 1) / count + 1);
    return heads->tiles = std::min(count * heads->tiles_each, kTilesPerThread * threads);
  };
  auto multiply = [=](long tile, float* scratch) {
    const long each = heads->tiles_each, end = (tile + 1) * count * each / heads->tiles;
    for (long item = tile * count * each / heads->tiles; item < end;) {
      char* start;
      const CodedArgs a = heads->args(item / each, start);
      for (const long last = std::min(end, (item / each + 1) * each); item < last; item++) kernels.multiply(a, item % each, scratch);
    }
  };
  auto cost = [=, depth = group.depth, weight = heads->matrices[0].weight] {
    return Cost{(double)count * weight.panels * weight.panel_bytes, 2.0 * rows->value * count * depth * width};
  };
  stages_.push_back({"heads' matmul " + std::to_string(group.depth) + " to " + std::to_string(width), plan, multiply, cost});

  require(!slots == !site && (!slots || (long)slots->size() >= capacity), "adapters need a slot for each row, and a site");
  if (!site) return;
  const Array& entries = site->entries;
  require(entries.ndim() == 3 && (long)entries.shape(0) == count && entries.stride(0) % kEntryWords == 0, "each head needs its adapters' entries");
  const AdaptArgs adapt = adapt_args(*site, width);
  auto plan_adapters = [=, slot = hold(*slots), first = (const AdapterEntry*)hold(entries), slot_count = (long)entries.shape(1),
                        apart = entries.stride(0) / kEntryWords, pool_lines = (long)site->pool.size() / kAdapterLine] {
    heads->adapt_tiles.clear();
    for (long row = 0, end; row < rows->value; row = end) {
      for (end = row + 1; end < std::min(rows->value, row + kAdapterRows) && slot[end] == slot[row];) end++;
      if (in_range(slot[row], -1, slot_count - 1, "an adapter slot") < 0) continue;
      for (long head = 0; head < count; head++) {
        const AdapterEntry* entry = first + head * apart + slot[row];
        if (check_entry(*entry, adapt, inputs, pool_lines)) heads->adapt_tiles.push_back({head, {entry, row, end - row, 0, width}});
      }
    }
    return (long)heads->adapt_tiles.size();
  };
  stages_.push_back({"adapt heads", plan_adapters, [=, kernel = kernels_->adapt](long tile, float* scratch) {
                       const auto& [head, own] = heads->adapt_tiles[tile];
                       AdaptArgs a = adapt;
                       a.x = heads->matrices[head].x, a.y = heads->matrices[head].out;
                       kernel(a, own, scratch);
                     }});
}

void Program::latent_rotary(Count rows, Matrix absorbed, Matrix queries, Matrix keys, std::optional<Indices> positions, Indices slots,
                            Matrix table, CacheArrays arrays, Matrix out) {
  const Cache cache = cache_of(arrays);
  require(cache.key_size > 0, "the cache must be a latent one");
  const long capacity = keys.shape(0), heads = absorbed.shape(1) / cache.head_size, turning = cache.key_size - cache.head_size;
  require(heads > 0 && turning % 2 == 0 && (long)queries.shape(1) >= heads * turning, "each head needs a latent query, and pairs to rotate");
  require((!positions || (long)positions->size() >= capacity) && (long)slots.size() >= capacity, "each row needs a position and a slot");
  const long query_size = queries.shape(1) / heads;
  const LatentRotaryArgs a = {rows_of(absorbed, heads * cache.head_size, capacity, "absorbed"), rows_of(queries, heads * query_size, capacity, "queries"),
                              rows_of(keys, cache.key_size, capacity, "keys"), rows_of(out, heads * cache.key_size, capacity, "out"),
                              rows_of(table, turning, positions ? 0 : capacity, "table"), cache, positions ? hold(*positions) : nullptr,
                              hold(slots), heads, query_size};
  auto check = [a, slot_count = (long)arrays.keys.shape(0) * cache.block_size, position_count = (long)table.shape(0)](long count) {
    all_below(a.slots, count, slot_count, "a cache slot");
    if (a.positions) all_below(a.positions, count, position_count, "a position");
  };
  add_by_row("latent rotary", rows, capacity, check, [a, kernel = kernels_->latent_rotary](long row) { kernel(a, row); });
}

}  // namespace tokenloom
