// A mixture of experts, as stages that run the dense kernels on each expert's rows.
//
// Layout. A pair is a token and one of its experts. Pairs are sorted by expert, and then by token, and every buffer
// between the stages has a row for each. An expert's rows are therefore the input of an ordinary matmul.
//
// Tiles. Routes are known only once the run is under way, but stages are cut before it. So each stage has a fixed
// number of tiles, and a tile takes an equal, consecutive share of whatever work the sorting stage has found.
//
// Order. A pair gets the arithmetic of a row in the dense kernels. The sum of a token's pairs is in kernels/experts.h.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "arguments.h"

namespace tokenloom {

constexpr long kMatmulTilesPerThread = 64, kRowTilesPerThread = 8;

// The same matrix of every expert, and the buffers around it.
struct Program::Projection {
  std::vector<CodedArgs> experts;
  std::vector<RemapArgs> remaps;  // for all experts, or empty
  MatmulKernels kernels;
  long inputs, depth, width;  // the depth is what a remap leaves of the inputs
  long weight_bytes;          // of one expert

  std::optional<AdaptArgs> adapt;
  const AdapterEntry* entries;
  long slots, entries_stride, pool_lines;

  // Of this run.
  Rows x, remapped, y;
  std::vector<char*> rounded;    // each expert's workspace
  std::vector<long> tile_ends;   // by expert, of the tiles of all so far
  std::vector<AdaptTile> adapt_tiles;

  bool reads_floats() const { return !kernels.round_row || experts[0].rounding.outliers; }
  long rounded_bytes(long rows) const { return kernels.round_row ? (workspace_bytes(experts[0], rows) + 63) / 64 * 64 : 0; }

  // Cuts each expert's matmul into tiles. `starts` are the experts' first rows.
  void plan(const std::vector<long>& starts, long threads_each, char* workspace) {
    const Rows from = remaps.empty() ? x : remapped;
    for (long expert = 0, tiles = 0; expert < (long)experts.size(); tile_ends[expert++] = tiles) {
      const long first = starts[expert], rows = starts[expert + 1] - first;
      if (!rows) continue;
      CodedArgs& a = experts[expert];
      a.x = {from.data ? row_of(from, first) : nullptr, from.stride}, a.out = {row_of(y, first), y.stride};
      rounded[expert] = workspace, workspace += rounded_bytes(rows);
      tiles += kernels.plan(a, rows, threads_each);
    }
  }

  // Brings one pair's inputs into the form that the matmul reads.
  void prepare(long expert, long first, long row, float* input) const {
    if (!remaps.empty()) remap_row(remaps[expert], input, row_of(remapped, row)), input = row_of(remapped, row);
    if (!kernels.round_row) return;
    CodedArgs a = experts[expert];
    a.x = {input, 0};
    kernels.round_row(a, row - first);
  }

  void multiply(long tile, float* scratch) const {
    const long expert = std::ranges::upper_bound(tile_ends, tile) - tile_ends.begin();
    kernels.multiply(experts[expert], tile - (expert ? tile_ends[expert - 1] : 0), scratch);
  }

  const AdapterEntry* entry(long expert, long slot) const { return entries + expert * entries_stride + slot; }
};

// One call's routes and buffers.
struct Program::Mixture {
  Projection in, out;
  Rows x;
  RouteRows routes;
  long first_expert;
  const int32_t* slots = nullptr;  // by token; null without adapters
  std::optional<ActivateArgs> activate;  // if the first matmul cannot do it
  CombineArgs combine;

  // Of this run.
  long tokens = 0, used = 0;
  std::vector<long> starts, next;  // by expert: its first row, and one more for the end; its next free row
  std::vector<int32_t> token_of, expert_of;  // by row
  std::vector<int32_t> places;               // by pair: its row, or -1 if another rank has its expert

  long held() const { return in.experts.size(); }
  long rows() const { return starts.back(); }
  bool gathers() const { return slots || (in.remaps.empty() && in.reads_floats()); }

  // Lays the buffers out from `space`, which may be null, and returns where the rounded activations start.
  long lay_out(char* space) {
    long bytes = 0;
    auto take = [&](long width) {
      const long stride = (width + 15) / 16 * 16 + 16;  // padded, as a recording's buffers are
      const Rows rows = {space ? (float*)(space + bytes) : nullptr, stride};
      bytes += tokens * routes.top_k * stride * sizeof(float);
      return rows;
    };
    in.x = out.y = combine.results = take(std::max(in.inputs, out.width));  // the results replace the gathered tokens
    out.x = in.y = take(in.width);
    if (activate) activate->y = in.y, activate->out = out.x = take(out.inputs);
    if (!in.remaps.empty() || !out.remaps.empty()) in.remapped = out.remapped = take(std::max(in.depth, out.depth));
    return bytes;
  }

  long space_bytes() {
    const long pairs = tokens * routes.top_k, most = std::min(pairs, held());
    auto rounded = [&](const Projection& p) { return p.rounded_bytes(pairs) + most * (p.rounded_bytes(0) + 64); };
    return lay_out(nullptr) + std::max(rounded(in), rounded(out));
  }

  // A counting sort, which keeps the order of the tokens.
  void sort() {
    auto each_pair = [&](auto visit) {
      for (long token = 0; token < tokens; token++) {
        for (long choice = 0; choice < routes.top_k; choice++) {
          const long expert = routes.experts[token * routes.experts_stride + choice] - first_expert;
          if (expert >= 0 && expert < held()) visit(token, token * routes.top_k + choice, expert);
        }
      }
    };
    std::ranges::fill(starts, 0);
    each_pair([&](long, long, long expert) { starts[expert + 1]++; });
    used = std::ranges::count_if(starts, [](long count) { return count > 0; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    next = starts;
    std::fill_n(places.begin(), tokens * routes.top_k, -1);
    each_pair([&](long token, long pair, long expert) {
      const long row = places[pair] = next[expert]++;
      token_of[row] = token, expert_of[row] = expert;
    });
  }

  // Every entry that this run could meet, since a stage that is under way may not throw.
  void check_adapters() const {
    std::vector<bool> seen(in.slots);
    for (long token = 0; token < tokens; token++) {
      const long slot = in_range(slots[token], -1, in.slots - 1, "an adapter slot");
      if (slot < 0 || seen[slot]) continue;
      seen[slot] = true;
      for (const Projection* p : {&in, &out})
        for (long expert = 0; expert < held(); expert++) check_entry(*p->entry(expert, slot), *p->adapt, p->inputs, p->pool_lines);
    }
  }

  // A tile is some consecutive rows of one expert and one slot.
  void plan_adapters(Projection& p) const {
    p.adapt->x = p.x, p.adapt->y = p.y;
    p.adapt_tiles.clear();
    for (long row = 0, end; row < rows(); row = end) {
      const long expert = expert_of[row], slot = slots[token_of[row]], limit = std::min(starts[expert + 1], row + kAdapterRows);
      for (end = row + 1; end < limit && slots[token_of[end]] == slot;) end++;
      if (slot < 0) continue;
      const AdapterEntry* entry = p.entry(expert, slot);
      if (entry->inputs || entry->scale || entry->shift) p.adapt_tiles.push_back({entry, row, end - row, 0, p.width});
    }
  }
};

RouteRows Program::route_rows(const IndexRows& experts, const Matrix& weights, long capacity) {
  const long top_k = experts.shape(1);
  require(top_k > 0 && (long)experts.shape(0) >= capacity && (top_k == 1 || !experts.size() || experts.stride(1) == 1),
          "each row needs its experts, side by side");
  return {hold(experts), experts.stride(0), rows_of(weights, top_k, capacity, "the experts' weights"), top_k};
}

void Program::route(Count rows, Matrix logits, bool renormalize, double scale, IndexRows experts, Matrix weights) {
  const long capacity = logits.shape(0), count = logits.shape(1);
  const RouteArgs a = {rows_of(logits, count, capacity, "logits"), route_rows(experts, weights, capacity), count, renormalize, (float)scale};
  in_range(a.routes.top_k, 1, count, "top_k");
  add_by_row("route", rows, capacity, [](long) {}, [a, kernel = kernels_->route](long row) { kernel(a, row); });
}

void Program::route_in_groups(Count rows, Matrix logits, Dense<float> bias, long groups, long chosen_groups, bool renormalize, double scale,
                              IndexRows experts, Matrix weights) {
  const long capacity = logits.shape(0), count = in_range(logits.shape(1), 2, kMaxExperts, "the number of experts");
  require((long)bias.size() == count && count % in_range(groups, 1, count / 2, "the number of groups") == 0,
          "each expert needs a bias, and the groups must be of one size");
  const GroupedRouteArgs a = {{rows_of(logits, count, capacity, "logits"), route_rows(experts, weights, capacity), count, renormalize, (float)scale},
                              hold(bias), groups, in_range(chosen_groups, 1, groups, "the number of chosen groups")};
  in_range(a.routes.top_k, 1, count / groups * chosen_groups, "top_k");
  add_by_row("route", rows, capacity, [](long) {}, [a, kernel = kernels_->route_in_groups](long row) { kernel(a, row); });
}

// Without their rows and workspaces.
void Program::group_args(const ExpertGroup& group, long inputs, Activation activation, std::vector<CodedArgs>& matrices, std::vector<RemapArgs>& remaps) {
  require(!group.matrices.empty(), "a group needs an expert");
  for (const auto& [panels, codes, bias, remap] : group.matrices) {
    require(!panels != !codes && (remap ? (long)remap->order.size() : inputs) == group.depth, "an expert's weight does not fit its inputs");
    CodedArgs a = codes ? coded(*codes, group.depth) : uncoded(*panels, group.depth, group.on_unit);
    static_cast<LinearArgs&>(a) = weight_args(a.weight, bias, activation, group.gated, group.width);
    matrices.push_back(a);
    const CodedArgs& first = matrices[0];
    require(!codes == !group.matrices[0].codes && !remap == !group.matrices[0].remap && a.weight.dtype == first.weight.dtype &&
                !a.coding.blocks.span_bytes == !first.coding.blocks.span_bytes && a.rounding.steps == first.rounding.steps &&
                a.rounding.outliers == first.rounding.outliers,
            "the experts of a group must be alike");
    if (remap) remaps.push_back(remap_args(remap->order, remap->shift, remap->factor));
    if (remap) all_below(remaps.back().order, group.depth, inputs, "a column");
  }
}

void Program::project(Projection& p, const ExpertGroup& group, long inputs, Activation activation, const std::optional<AdapterSite>& site) {
  const long count = group.matrices.size();
  p.inputs = inputs, p.depth = group.depth, p.width = group.width;
  p.rounded.resize(count), p.tile_ends.resize(count);
  group_args(group, inputs, activation, p.experts, p.remaps);
  for (long expert = 0; expert < count; expert++) p.experts[expert].workspace = &p.rounded[expert];
  const auto& codes = group.matrices[0].codes;
  p.weight_bytes = p.experts[0].weight.panels * p.experts[0].weight.panel_bytes + (codes ? bytes_beside(*codes) : 0);
  p.kernels = matmul_kernels(p.experts[0]);
  if (!site) return;
  const Array& entries = site->entries;
  require(entries.ndim() == 3 && (long)entries.shape(0) == count && entries.stride(0) % kEntryWords == 0, "each expert needs its adapters' entries");
  p.adapt = adapt_args(*site, p.width);
  p.entries = (const AdapterEntry*)hold(entries), p.slots = entries.shape(1), p.entries_stride = entries.stride(0) / kEntryWords;
  p.pool_lines = site->pool.size() / kAdapterLine;
}

void Program::mix_experts(Count rows, Matrix x, IndexRows experts, Matrix weights, long first, ExpertGroup mlp_in, ExpertGroup mlp_out,
                          Activation activation, bool gated, std::optional<Indices> slots, std::optional<AdapterSite> in_site,
                          std::optional<AdapterSite> out_site, Matrix out) {
  const long capacity = x.shape(0), threads = machine_->pool.threads();
  require(!slots == !in_site && !slots == !out_site && (!slots || (long)slots->size() >= capacity), "adapters need a slot for each row, and two sites");
  require(!mlp_out.gated && !(mlp_in.gated && (slots || !gated)), "only an MLP that is gated and has no adapters may be packed as gated");
  const bool fused = mlp_in.gated || (!gated && !slots);
  const long wide = gated && !fused ? mlp_in.width / 2 : mlp_in.width;

  auto m = std::make_shared<Mixture>();
  project(m->in, mlp_in, x.shape(1), fused ? activation : Activation::none, in_site);
  project(m->out, mlp_out, wide, Activation::none, out_site);
  require((long)m->out.experts.size() == m->held() && (!slots || m->in.slots == m->out.slots), "the two matrices must have the same experts and slots");
  m->x = rows_of(x, x.shape(1), capacity, "x"), m->routes = route_rows(experts, weights, capacity), m->first_expert = first;
  if (slots) m->slots = hold(*slots);
  if (!fused) m->activate = {{}, {}, wide, activation, gated};
  m->starts.resize(m->held() + 1);
  for (auto* by_pair : {&m->token_of, &m->expert_of, &m->places}) by_pair->resize(capacity * m->routes.top_k);
  m->combine = {{}, rows_of(out, mlp_out.width, capacity, "out"), m->routes, m->places.data(), mlp_out.width};

  auto check = [=, machine = machine_.get()] {
    m->tokens = in_range(rows->value, 0, capacity, "the row count");
    if (m->slots) m->check_adapters();
    machine->expert_space.reserve(m->space_bytes());
    return std::min(m->tokens, 1L);
  };
  auto sort = [=, machine = machine_.get()](long, float*) {
    char* space = machine->expert_space.start;
    char* rounded = space + m->lay_out(space);
    m->sort();
    for (Projection* p : {&m->in, &m->out}) {
      p->plan(m->starts, (threads - 1) / std::max(m->used, 1L) + 1, rounded);
      if (m->slots) m->plan_adapters(*p);
    }
  };
  stages_.push_back({"sort by expert", check, sort});

  // Adds a stage whose tiles share `count()` items of work.
  auto add_shared = [&](std::string name, std::function<long()> tiles, auto count, auto work) {
    auto planned = std::make_shared<long>();
    stages_.push_back({name, [=] { return *planned = m->tokens ? tiles() : 0; }, [=](long tile, float* scratch) {
                         for (long all = count(), item = tile * all / *planned; item < (tile + 1) * all / *planned; item++) work(item, scratch);
                       }});
  };
  auto add_by_pair = [&](const char* name, auto work) {
    auto tiles = [=] { return std::min({m->tokens * m->routes.top_k, m->tokens * threads, kRowTilesPerThread * threads}); };
    add_shared(name, tiles, [=] { return m->rows(); }, [=](long row, float*) { work(m->expert_of[row], row); });
  };
  auto add_projection = [&](const Projection* p, long outputs) {
    auto tiles = [=] { return kMatmulTilesPerThread * threads; };
    add_shared("experts' matmul " + std::to_string(p->depth) + " to " + std::to_string(outputs), tiles,
               [=] { return p->tile_ends.back(); }, [=](long tile, float* scratch) { p->multiply(tile, scratch); });
    stages_.back().cost = [=] { return Cost{(double)m->used * p->weight_bytes, 2.0 * m->rows() * p->depth * outputs}; };
    if (!m->slots) return;
    auto adapt_tiles = [=] { return std::any_of(m->slots, m->slots + m->tokens, [](int32_t slot) { return slot >= 0; }) ? tiles() : 0; };
    add_shared("adapt experts", adapt_tiles, [=] { return (long)p->adapt_tiles.size(); },
               [=, kernel = kernels_->adapt](long tile, float* scratch) { kernel(*p->adapt, p->adapt_tiles[tile], scratch); });
  };

  add_by_pair("gather for experts", [=, gathers = m->gathers()](long expert, long row) {
    float* token = row_of(m->x, m->token_of[row]);
    if (gathers) std::memcpy(row_of(m->in.x, row), token, m->in.inputs * sizeof(float));
    m->in.prepare(expert, m->starts[expert], row, token);
  });
  add_projection(&m->in, mlp_in.width * (mlp_in.gated ? 2 : 1));
  if (m->activate || m->out.kernels.round_row || !m->out.remaps.empty()) {
    add_by_pair("round for experts", [=, kernel = kernels_->activate](long expert, long row) {
      if (m->activate) kernel(*m->activate, row);
      m->out.prepare(expert, m->starts[expert], row, row_of(m->out.x, row));
    });
  }
  add_projection(&m->out, mlp_out.width);
  add_by_row("combine", rows, capacity, [](long) {}, [=, kernel = kernels_->combine](long row) { kernel(m->combine, row); });
}

}  // namespace tokenloom
