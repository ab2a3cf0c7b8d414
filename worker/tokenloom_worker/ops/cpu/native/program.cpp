// Checks each op's arguments and turns the call into a stage for the thread pool.
#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "arguments.h"
#include "attention_plan.h"

namespace tokenloom {
namespace {

constexpr long kRowsPerTile = 8;
constexpr long kAdapterColumns = 16384;     // in one tile
constexpr long kReplacedWeights = 1 << 17;  // in one tile, so that they stay in L2 from one row to the next
constexpr long kDeepestSplit = (1 << 17) - 1;  // so that a sum of products of bytes fits 32 bits
constexpr long kSettings = 6;  // temperature, top_k, top_p, min_p, repetition_penalty, uniform

bool needs_unit(const Rounding& rounding) { return rounding.steps == Steps::split || rounding.steps == Steps::bf16; }

bool suits_unit(const CodedArgs& a) {
  const bool bytes_by_row = a.rounding.steps == Steps::row || a.rounding.steps == Steps::fixed;
  return needs_unit(a.rounding) || (bytes_by_row && !a.rounding.outliers && a.weight.depth <= kDeepestSplit);
}

DType dtype_of(const Array& array) {
  const auto dtype = array.dtype();
  if (dtype == nb::dtype<float>()) return DType::f32;
  if (dtype.bits == 16 && dtype.code == (uint8_t)nb::dlpack::dtype_code::Float) return DType::f16;
  require(dtype.bits == 16 && dtype.code == (uint8_t)nb::dlpack::dtype_code::Bfloat, "expected float32, float16 or bfloat16");
  return DType::bf16;
}

template <class A>
bool has_shape(const A& array, std::initializer_list<long> shape) {
  if (array.ndim() != shape.size()) return false;
  long stride = 1;
  for (long axis = shape.size() - 1; axis >= 0; stride *= shape.begin()[axis--]) {
    if ((long)array.shape(axis) != shape.begin()[axis]) return false;
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return false;
  }
  return true;
}

// Says how a block format's codes become bytes. Codes with mins need no middle while their sums fit without one.
void read_levels(Coding& c) {
  Blocks& b = c.blocks;
  b.unit = 1, b.middle = b.mins && c.bits <= 4 ? 0 : 1 << (in_range(c.bits, 2, 8, "the bits of a code") - 1);
  if (c.levels != Levels::codebook) return;
  const std::span levels(c.codebook, 16);
  if (std::ranges::any_of(levels, [](float level) { return level != std::trunc(level); })) b.unit = 0.5;
  b.middle = std::ranges::all_of(levels, [&](float level) { return std::abs(level / b.unit) <= 16; }) ? 16 : 128;
  for (long code = 0; code < 16; code++) {
    const float byte = levels[code] / b.unit + b.middle;
    require(byte >= 0 && byte <= 255 && byte == std::trunc(byte), "a block format's levels, or twice them, must be 8-bit integers");
    b.table[code] = byte;
  }
}

long columns_of_a_tile(const AdapterEntry& entry) {
  const long unit = 3 * kAdapterPanel;  // what a single row takes at once
  for (const auto& part : entry.parts)
    if (part.up && part.start < 0) return std::clamp(kReplacedWeights / entry.inputs / unit * unit, unit, kAdapterColumns);
  return kAdapterColumns;
}

}  // namespace

Rows Program::rows_of(const Matrix& matrix, long width, long capacity, const char* name) {
  if ((long)matrix.shape(1) != width || (long)matrix.shape(0) < capacity || (width > 1 && matrix.size() && matrix.stride(1) != 1))
    throw std::invalid_argument(std::string(name) + " must have " + std::to_string(capacity) + " contiguous rows of " +
                                std::to_string(width));
  return {hold(matrix), matrix.stride(0)};
}

PackedMatrix Program::packed(const Array& panels, long depth) {
  const long panel_size = (depth + depth % 2) * kernels_->panel_width;
  require(depth > 0 && panels.ndim() == 2 && has_shape(panels, {(long)panels.shape(0), panel_size}),
          "the weight is not packed for this depth and instruction set");
  return {hold(panels), dtype_of(panels), (long)panels.shape(0), depth, panel_size * (long)panels.itemsize()};
}

CodedArgs Program::coded(const CodedWeight& w, long depth) {
  if (const auto* arrays = std::get_if<BlockArrays>(&w.scales)) return blocked(w, *arrays, depth);
  const Array& scales = std::get<Array>(w.scales);
  const long panels = w.codes.shape(0), lanes = kernels_->panel_width, group = w.group ? w.group : depth;
  const Rounding& rounding = w.rounding;
  if (w.bits == 16) require(rounding.steps == Steps::run && dtype_of(scales) == DType::f32, "16-bit codes need float32 scales and inputs rounded by runs");
  else require(w.bits == 4 ? w.levels != Levels::e4m3 : w.bits == 8 && w.levels != Levels::codebook, "the levels do not fit the bits");
  require(depth > 0 && w.group >= 0 && w.group % 4 == 0 && w.codebook.size() == 16, "a group must be a multiple of 4, and a codebook 16 long");
  const long groups = (depth + group - 1) / group, panel_bytes = (depth + kInputSpan - 1) / kInputSpan * kInputSpan * lanes * w.bits / 8;
  require(has_shape(w.codes, {panels, panel_bytes}) && has_shape(scales, {panels, groups, lanes}) &&
              (!w.zeros || has_shape(*w.zeros, {panels, groups, lanes})),
          "the weight is not packed for this depth and instruction set");
  require(machine_->unit || !needs_unit(rounding), "this rounding needs a matrix unit");
  require(rounding.steps != Steps::split || (depth <= kDeepestSplit && !rounding.outliers), "16 bits with a step for a row need fewer inputs, and no outliers");
  if (rounding.steps == Steps::bf16) {
    require(w.group % kInputSpan == 0, "rounding needs groups of whole spans");
  } else if (rounding.steps != Steps::none) {
    const bool fine = rounding.steps == Steps::fine;
    require((fine ? w.levels != Levels::e4m3 : w.levels == Levels::integer) && w.group % kInputSpan == 0,
            "rounding needs integer levels, or a codebook if it is fine, in groups of whole spans");
    const bool bounded = rounding.steps == Steps::bounded, by_span = fine || bounded || rounding.steps == Steps::span;
    require(!bounded || (w.bits == 8 && !w.zeros), "bounded steps need 8 bits and no zeros");
    require(by_span || (w.bits >= 8 && groups == 1 && !w.zeros), "a step for more than a span needs 8 bits or more, no groups and no zeros");
    require(!rounding.outliers || !(by_span || rounding.steps == Steps::run), "outliers need a step for a whole row");
  }
  CodedArgs a = {};
  a.weight = {hold(w.codes), DType::i8, panels, depth, panel_bytes};
  a.coding = {w.bits, w.levels, hold(w.codebook), group, groups, hold(scales), dtype_of(scales), w.zeros ? hold(*w.zeros) : nullptr};
  a.rounding = rounding;
  return a;
}

CodedArgs Program::blocked(const CodedWeight& w, const BlockArrays& arrays, long depth) {
  const long panels = w.codes.shape(0), spans = (depth + kInputSpan - 1) / kInputSpan;
  require(depth > 0 && w.codebook.size() == 16 && !w.zeros && w.levels != Levels::e4m3, "a block format has integers or a codebook of 16, and no zeros");
  require(w.rounding.steps == Steps::none || w.rounding.steps == Steps::span || (w.rounding.steps == Steps::bf16 && machine_->unit),
          "a block format takes floats, 8 bits by span, or bfloat16 on a matrix unit");
  require(arrays.super_group >= 0 && arrays.super_group % kInputSpan == 0, "a super group must be whole spans");
  CodedArgs a = {};
  a.coding = {w.bits, w.levels, hold(w.codebook), w.group, 0, nullptr, arrays.scale_dtype, nullptr};
  a.rounding = w.rounding;
  Blocks& b = a.coding.blocks;
  b.mins = arrays.mins, b.super_spans = arrays.super_group ? arrays.super_group / kInputSpan : spans, b.supers = (spans - 1) / b.super_spans + 1;
  read_levels(a.coding);
  b.span_bytes = kernels_->block_span_bytes(a.coding);
  require(b.span_bytes, "no CPU kernel reads this block format");
  require(has_shape(w.codes, {panels, spans * b.span_bytes}), "the weight is not packed for this depth and instruction set");
  a.weight = {hold(w.codes), DType::i8, panels, depth, spans * b.span_bytes};

  if (arrays.super_scales) b.super_dtype = dtype_of(*arrays.super_scales);
  auto supers = [&](const std::optional<Array>& array) -> const void* {
    if (!array) return nullptr;
    require(has_shape(*array, {panels, b.supers, kernels_->panel_width}) && dtype_of(*array) == b.super_dtype && b.super_dtype != DType::bf16,
            "super scales must be packed in panels, as float16 or float32");
    require(arrays.scale_dtype != DType::f16 && arrays.scale_dtype != DType::e8m0, "these scales take no super scales");
    return hold(*array);
  };
  b.super_scales = supers(arrays.super_scales), b.super_mins = supers(arrays.super_mins);
  return a;
}

// A weight of floats. Its bits are 16 if the matrix unit takes it, and otherwise 0.
CodedArgs Program::uncoded(const Array& panels, long depth, bool on_unit) {
  CodedArgs a = {};
  a.weight = packed(panels, depth);
  if (on_unit && machine_->unit && a.weight.dtype == DType::bf16 && depth % UnitKernels::kStepInputs == 0) a.coding.bits = 16, a.rounding.steps = Steps::bf16;
  return a;
}

LinearArgs Program::weight_args(PackedMatrix weight, const std::optional<Dense<float>>& bias, Activation activation, bool gated, long width) {
  const long per_panel = kernels_->panel_width / (gated ? 2 : 1);
  require(weight.panels == (width + per_panel - 1) / per_panel, "the weight and the output differ in width");
  require(!bias || (long)bias->size() == weight.panels * kernels_->panel_width, "the bias is not padded to whole panels");
  return {{}, {}, {}, weight, bias ? hold(*bias) : nullptr, width, activation, gated};
}

Program::MatmulKernels Program::matmul_kernels(const CodedArgs& a) const {
  if (machine_->unit && suits_unit(a)) return {machine_->unit->plan_linear, machine_->unit->round_row, machine_->unit->rounded_linear};
  if (a.rounding.steps != Steps::none && a.coding.blocks.span_bytes) return {kernels_->plan_blocks, kernels_->round_blocks, kernels_->block_linear};
  if (a.rounding.steps != Steps::none) return {kernels_->plan_linear, kernels_->round_row, kernels_->rounded_linear};
  if (a.coding.bits) return {kernels_->plan_linear, nullptr, kernels_->coded_linear};
  return {kernels_->plan_linear, nullptr, kernels_->linear};
}

RemapArgs Program::remap_args(const Indices& order, const Dense<float>& shift, const Dense<float>& factor) {
  require(shift.size() == order.size() && factor.size() == order.size(), "each column needs a shift and a factor");
  return {hold(order), hold(shift), hold(factor), (long)order.size()};
}

// Without its rows.
AdaptArgs Program::adapt_args(const AdapterSite& site, long width) {
  const Array& entries = site.entries;
  const long last = entries.ndim() - 1;
  require(last > 0 && entries.dtype() == nb::dtype<int32_t>() && entries.shape(last) == kEntryWords && entries.stride(last) == 1 &&
              (entries.shape(last - 1) < 2 || entries.stride(last - 1) == kEntryWords) && site.widths.size() <= kAdapterParts,
          "the site is not laid out as adapters are");
  AdaptArgs a = {{}, {}, nullptr, site.first, hold(site.pool), dtype_of(site.type), {}};
  for (size_t p = 0; p < site.widths.size(); p++) a.widths[p] = in_range(site.widths[p], 0, width, "a part's width");
  require(a.widths[0] + a.widths[1] + a.widths[2] == width, "the parts must cover y");
  return a;
}

Cache Program::cache_of(const CacheArrays& arrays) {
  const auto& [keys, values, token_steps, static_steps] = arrays;
  require(keys.ndim() == 4, "keys must be [blocks, heads, head size, block size]");
  const long blocks = keys.shape(0), heads = keys.shape(1), size = keys.shape(2), block_size = keys.shape(3);
  const bool latent = values.ndim() == 4 && values.data() == keys.data() && (long)values.shape(3) < size;
  require(!latent || (heads == 1 && values.shape(3) > 0 && !static_steps), "a latent cache has one head, and no static steps");
  require(has_shape(keys, {blocks, heads, size, block_size}) && (latent || has_shape(values, {blocks, heads, block_size, size})) &&
              keys.dtype() == values.dtype(),
          "keys and values must be contiguous, with matching shapes and types");
  require(heads > 0 && block_size > 0 && block_size % kKeyGroup == 0, "the block size must be a multiple of 16");
  const bool words = keys.dtype() == nb::dtype<int16_t>();
  require(!words || (kernels_->word_attention && token_steps && !latent && size % kKeyGroup == 0),
          "an int16 cache needs the AVX2 kernels, steps for each token, values of its own, and a head size that is a multiple of 16");
  const DType dtype = words ? DType::i16 : keys.dtype() == nb::dtype<int8_t>() ? DType::i8 : keys.dtype() == nb::dtype<uint8_t>() ? DType::f8 : dtype_of(keys);
  require(!!token_steps + !!static_steps == (words || keys.itemsize() == 1) && (!token_steps || has_shape(*token_steps, {blocks, heads, 2, block_size})) &&
              (!static_steps || has_shape(*static_steps, {2, heads, size})),
          "an 8-bit or int16 cache, and no other, has steps for each token or for each channel");
  in_range(size, 1, kMaxHeadSize, "the head size");
  return {hold(keys), hold(values), dtype, heads, latent ? (long)values.shape(3) : size, block_size,
          token_steps ? hold(*token_steps) : nullptr, static_steps ? hold(*static_steps) : nullptr, latent ? size : 0};
}

struct Program::RowChain {
  size_t stage;
  Count rows;
  std::vector<std::function<void(long count)>> checks = {};
  std::vector<std::function<void(long row)>> ops = {};
  long count = 0, tile_rows = 0;
};

// Ops that follow each other, and of which a row reads only that row, share one stage and so one barrier.
void Program::add_by_row(const char* name, Count rows, long capacity, std::function<void(long count)> check, std::function<void(long row)> row) {
  if (chain_ && chain_->stage + 1 == stages_.size() && chain_->rows == rows) {
    stages_.back().name += std::string(", ") + name;
  } else {
    chain_ = std::make_shared<RowChain>(RowChain{stages_.size(), rows});
    auto plan = [chain = chain_, threads = machine_->pool.threads()] {
      chain->count = chain->rows->value;
      for (const auto& each : chain->checks) each(chain->count);
      chain->tile_rows = std::clamp(chain->count / threads, 1L, kRowsPerTile);
      return (chain->count + chain->tile_rows - 1) / chain->tile_rows;
    };
    auto run = [chain = chain_](long tile, float*) {
      for (long r = tile * chain->tile_rows; r < std::min(chain->count, (tile + 1) * chain->tile_rows); r++)
        for (const auto& op : chain->ops) op(r);
    };
    stages_.push_back({name, plan, run});
  }
  chain_->checks.push_back([=](long count) { check(in_range(count, 0, capacity, "the row count")); });
  chain_->ops.push_back(row);
}

void Program::add_matmul(Count rows, const Matrix& x, CodedArgs weight, const std::optional<Dense<float>>& bias, Activation activation,
                         bool gated, const std::optional<Matrix>& residual, const Matrix& out, long other_bytes) {
  const long capacity = x.shape(0), depth = x.shape(1), width = out.shape(1), outputs = width * (gated ? 2 : 1);
  auto a = std::make_shared<CodedArgs>(weight);
  static_cast<LinearArgs&>(*a) = weight_args(weight.weight, bias, activation, gated, width);
  a->x = rows_of(x, depth, capacity, "x"), a->out = rows_of(out, width, capacity, "out");
  if (residual) a->residual = rows_of(*residual, width, capacity, "residual");
  a->workspace = &machine_->workspace.start;

  const MatmulKernels kernels = matmul_kernels(*a);
  if (kernels.round_row) {
    auto prepare = [a, machine = machine_.get()](long count) { machine->workspace.reserve(workspace_bytes(*a, count)); };
    add_by_row("round", rows, capacity, prepare, [a, kernel = kernels.round_row](long row) { kernel(*a, row); });
  }
  const long bytes = a->weight.panels * a->weight.panel_bytes;
  stages_.push_back({"matmul " + std::to_string(depth) + " to " + std::to_string(outputs),
                     [=, plan = kernels.plan, threads = machine_->pool.threads()] {
                       return plan(*a, in_range(rows->value, 0, capacity, "the row count"), threads);
                     },
                     [a, kernel = kernels.multiply](long tile, float* scratch) { kernel(*a, tile, scratch); },
                     [=] { return Cost{(double)bytes + other_bytes, 2.0 * a->rows * depth * outputs}; },
                     {{(const char*)a->weight.data, (size_t)bytes}, &a->streams}, a->out.data});
}

void Program::embed(Count rows, Indices ids, Array panels, long entries, std::optional<Matrix> residual, Matrix out) {
  const long capacity = ids.size(), width = out.shape(1);
  const EmbedArgs a = {packed(panels, width), hold(ids), residual ? rows_of(*residual, width, capacity, "residual") : Rows{},
                       rows_of(out, width, capacity, "out")};
  in_range(entries, 1, a.table.panels * kernels_->panel_width, "the table's length");
  add_by_row("embed", rows, capacity, [=](long count) { all_below(a.ids, count, entries, "an embedding index"); },
             [a, kernel = kernels_->embed](long row) { kernel(a, row); });
}

void Program::add(Count rows, Matrix x, Matrix update, Matrix out) {
  const long capacity = x.shape(0), width = x.shape(1);
  const Rows a = rows_of(x, width, capacity, "x"), b = rows_of(update, width, capacity, "update"),
             sum = rows_of(out, width, capacity, "out");
  add_by_row("add", rows, capacity, [](long) {}, [=](long row) {
    const float *left = a.data + row * a.stride, *right = b.data + row * b.stride;
    std::transform(left, left + width, right, sum.data + row * sum.stride, std::plus<float>());
  });
}

void Program::scale(Count rows, Matrix x, double factor, double cap, Matrix out) {
  const long capacity = x.shape(0), width = x.shape(1);
  const ScaleArgs a = {rows_of(x, width, capacity, "x"), rows_of(out, width, capacity, "out"), width, (float)factor, (float)cap};
  add_by_row("scale", rows, capacity, [](long) {}, [a, kernel = kernels_->scale](long row) { kernel(a, row); });
}

void Program::norm(Count rows, Matrix x, Dense<float> weight, std::optional<Dense<float>> bias, double eps, bool center,
                   long size, Matrix out) {
  const long capacity = x.shape(0), width = x.shape(1), normed = weight.size();
  require(size > 0 && normed % size == 0 && normed <= width, "the weight must cover whole parts of a row");
  require(!bias || bias->size() == weight.size(), "bias and weight must have one length");
  const NormArgs a = {rows_of(x, width, capacity, "x"), rows_of(out, width, capacity, "out"), hold(weight),
                      bias ? hold(*bias) : nullptr, width, normed, size, (float)eps, center};
  add_by_row("norm", rows, capacity, [](long) {}, [a, kernel = kernels_->norm](long row) { kernel(a, row); });
}

void Program::linear(Count rows, Matrix x, Array panels, std::optional<Dense<float>> bias, Activation activation,
                     bool gated, std::optional<Matrix> residual, bool on_unit, Matrix out) {
  add_matmul(rows, x, uncoded(panels, x.shape(1), on_unit), bias, activation, gated, residual, out, 0);
}

void Program::make_words(Array panels, Dense<float, 3> scales) {
  require(panels.ndim() == 2 && panels.itemsize() == 2, "the panels must be bfloat16 or float16");
  const long count = panels.shape(0), lanes = kernels_->panel_width, depth = panels.shape(1) / lanes;
  require(has_shape(panels, {count, depth * lanes}) && depth % kInputSpan == 0 && has_shape(scales, {count, 1, lanes}),
          "the panels must be whole spans deep, and each output needs a scale");
  auto run = [=, kernel = kernels_->make_words, dtype = dtype_of(panels), panels = (int16_t*)hold(panels), scales = hold(scales)](long panel, float*) {
    kernel(panels + panel * depth * lanes, dtype, depth, scales + panel * lanes);
  };
  stages_.push_back({"make words", [=] { return count; }, run});
}

void Program::coded_embed(Count rows, Indices ids, CodedWeight table, long entries, std::optional<Matrix> residual, Matrix out) {
  const long capacity = ids.size(), width = out.shape(1);
  CodedArgs a = coded(table, width);
  a.residual = residual ? rows_of(*residual, width, capacity, "residual") : Rows{};
  a.out = rows_of(out, width, capacity, "out");
  in_range(entries, 1, a.weight.panels * kernels_->panel_width, "the table's length");
  const int32_t* id = hold(ids);
  add_by_row("embed", rows, capacity, [=](long count) { all_below(id, count, entries, "an embedding index"); },
             [=, kernel = kernels_->coded_embed](long row) { kernel(a, id[row], row); });
}

void Program::coded_linear(Count rows, Matrix x, CodedWeight weight, std::optional<Dense<float>> bias, Activation activation,
                           bool gated, std::optional<Matrix> residual, Matrix out) {
  add_matmul(rows, x, coded(weight, x.shape(1)), bias, activation, gated, residual, out, bytes_beside(weight));
}

void Program::remap(Count rows, Matrix x, Indices order, Dense<float> shift, Dense<float> factor, Matrix out) {
  const long capacity = x.shape(0), available = x.shape(1);
  const RemapArgs a = remap_args(order, shift, factor);
  const Rows from = rows_of(x, available, capacity, "x"), to = rows_of(out, a.width, capacity, "out");
  add_by_row("remap", rows, capacity, [=](long) { all_below(a.order, a.width, available, "a column"); },
             [=](long row) { remap_row(a, row_of(from, row), row_of(to, row)); });
}

void Program::rotary(Count rows, Matrix qkv, std::optional<Indices> positions, std::optional<Indices> slots, std::optional<Matrix> table,
                     CacheArrays arrays, Matrix queries) {
  const Cache cache = cache_of(arrays);
  const long capacity = qkv.shape(0), width = queries.shape(1), slot_count = arrays.keys.shape(0) * cache.block_size;
  const long rotary_size = table ? table->shape(1) : 0, position_count = table ? table->shape(0) : 0;
  require(!cache.key_size, "a latent cache has a rotary op of its own");
  require(width % cache.head_size == 0 && rotary_size % 2 == 0 && rotary_size <= cache.head_size,
          "queries, rotary table and cache disagree on the head size");
  require((!positions || (long)positions->size() >= capacity) && (!slots || (long)slots->size() >= capacity), "each row needs a position and a slot");
  const RotaryArgs a = {rows_of(qkv, width + (slots ? 2 * cache.heads * cache.head_size : 0), capacity, "qkv"),
                        rows_of(queries, width, capacity, "queries"), cache, positions ? hold(*positions) : nullptr, slots ? hold(*slots) : nullptr,
                        table ? rows_of(*table, rotary_size, positions ? 0 : capacity, "table") : Rows{}, rotary_size, width / cache.head_size};
  auto check = [=](long count) {
    if (a.slots) all_below(a.slots, count, slot_count, "a cache slot");
    if (rotary_size && a.positions) all_below(a.positions, count, position_count, "a position");
  };
  add_by_row("rotary", rows, capacity, check, [a, kernel = kernels_->rotary](long row) { kernel(a, row); });
}

void Program::attention(Count sequences, std::optional<Dense<float>> sinks, Matrix queries, CacheArrays arrays, Indices query_counts,
                        Indices key_counts, Indices block_starts, Indices block_ids, std::optional<Indices> open_counts,
                        double scale, std::optional<long> window, std::optional<Dense<float>> slopes, double cap, bool on_unit, Matrix out) {
  const Cache cache = cache_of(arrays);
  const long capacity = queries.shape(0), width = out.shape(1), group = width / cache.head_size / cache.heads;
  require(group > 0 && width == group * cache.heads * cache.head_size, "query heads must be a multiple of KV heads");
  require(key_counts.size() == query_counts.size() && block_starts.size() == query_counts.size(),
          "each sequence needs a query count, a key count and a block start");
  require(!open_counts || open_counts->size() == query_counts.size(), "each sequence needs an open count");
  require(!slopes || (long)slopes->size() == group * cache.heads, "each query head needs a slope");
  require(!sinks || (long)sinks->size() == group * cache.heads, "each query head needs a sink");
  const AttentionArgs a = {rows_of(queries, cache.key_size ? group * cache.key_size : width, capacity, "queries"), rows_of(out, width, capacity, "out"), cache, group,
                           (float)scale, (float)cap, in_range(window.value_or(INT32_MAX), 1, INT32_MAX, "the window"),
                           slopes ? hold(*slopes) : nullptr, &machine_->workspace.start, sinks ? hold(*sinks) : nullptr};
  auto cut = std::make_shared<AttentionPlan>();
  on_unit = on_unit && machine_->unit && !cache.key_size && cache.dtype != DType::f32 && cache.dtype != DType::f16 && cache.head_size % UnitKernels::kStepInputs == 0;
  const long tile_rows = on_unit ? UnitKernels::kAttentionRows : cache.key_size ? kLatentRows : kMaxAttentionRows;

  auto plan = [=, most = (long)query_counts.size(), listed = (long)block_ids.size(), blocks = (long)arrays.keys.shape(0),
               query_counts = hold(query_counts), key_counts = hold(key_counts), block_starts = hold(block_starts),
               block_ids = hold(block_ids), open_counts = open_counts ? hold(*open_counts) : nullptr, machine = machine_.get()] {
    const long heads = std::min(group, tile_rows), tokens = tile_rows / heads;
    cut->wholes.clear();
    for (long s = 0, row = 0, count = in_range(sequences->value, 0, most, "the sequence count"); s < count; s++) {
      const long length = in_range(query_counts[s], 0, capacity - row, "a query count");
      const long start = in_range(block_starts[s], 0, listed, "a block start");
      const long context = in_range(key_counts[s], length, (listed - start) * cache.block_size, "a key count");
      const long open = open_counts ? in_range(open_counts[s], 0, context, "an open count") : 0;
      all_below(block_ids + start, (context + cache.block_size - 1) / cache.block_size, blocks, "a block id");
      for (long kv_head = 0; kv_head < cache.heads; kv_head++)
        for (long head = 0; head < group; head += heads)
          for (long t = 0; t < length; t += tokens)
            cut->wholes.push_back({block_ids + start, row + t, std::min(tokens, length - t), context - length + t + 1, kv_head,
                              head, std::min(heads, group - head), open, 0, 0, 0});
      row += length;
    }
    machine->workspace.reserve(cut->divide(a, machine->pool.threads()) * sizeof(float));
    return (long)cut->tiles.size();
  };
  auto cost = [=, item = (long)arrays.keys.itemsize(), query_counts = query_counts.data(), key_counts = key_counts.data()] {
    Cost total = {};
    const long key_size = cache.key_size ? cache.key_size : cache.head_size, stored = cache.key_size ? key_size : 2 * key_size;
    for (long s = 0; s < sequences->value; s++) {
      total.bytes += 1.0 * std::min<long>(key_counts[s], a.window + query_counts[s]) * cache.heads * stored * item;
      for (long t = 0; t < query_counts[s]; t++) total.operations += 2.0 * std::min(key_counts[s] - t, a.window) * (width + group * cache.heads * key_size);
    }
    return total;
  };
  const auto kernel = on_unit                     ? machine_->unit->attention
                      : cache.key_size            ? kernels_->latent_attention
                      : cache.dtype == DType::i16 ? kernels_->word_attention
                                                  : kernels_->attention;
  auto run = [=](long tile, float* scratch) {
    kernel(a, cut->tiles[tile], cut->tiles[std::min<long>(tile + 1, cut->tiles.size() - 1)], scratch);
  };
  stages_.push_back({"attention", plan, run, cost});
  stages_.push_back({"merge attention", [=] { return (long)cut->merges.size(); },
                     [=, kernel = kernels_->merge_attention](long tile, float* scratch) { kernel(a, cut->merges[tile], scratch); }});
}

void Program::join(Count rows, std::vector<Matrix> parts, Matrix out) {
  const long capacity = out.shape(0);
  std::vector<std::pair<Rows, long>> sources;  // with their widths
  long width = 0;
  for (const Matrix& part : parts) sources.emplace_back(rows_of(part, part.shape(1), capacity, "a part"), part.shape(1)), width += part.shape(1);
  add_by_row("join", rows, capacity, [](long) {}, [sources, joined = rows_of(out, width, capacity, "out")](long row) {
    float* to = row_of(joined, row);
    for (const auto& [from, count] : sources) to = std::copy_n(row_of(from, row), count, to);
  });
}

void Program::gather(Count rows, Matrix x, Indices indices, Matrix out) {
  const long capacity = indices.size(), width = x.shape(1), available = x.shape(0);
  const Rows from = rows_of(x, width, available, "x"), to = rows_of(out, width, capacity, "out");
  const int32_t* index = hold(indices);
  chain_ = nullptr;  // it reads other rows, which must be written by then, and not yet overwritten
  add_by_row("gather", rows, capacity, [=](long count) { all_below(index, count, available, "a row index"); },
             [=](long row) { std::memcpy(to.data + row * to.stride, from.data + index[row] * from.stride, width * sizeof(float)); });
  chain_ = nullptr;
}

void Program::adapt(Count rows, Matrix y, std::optional<Matrix> x, std::optional<Indices> ids, Indices slots, AdapterSite site) {
  const long capacity = y.shape(0), width = y.shape(1), depth = ids ? -1 : x ? x->shape(1) : 0;
  require((long)slots.size() >= capacity && (!ids || (!x && (long)ids->size() >= capacity)), "each row needs a slot, and one kind of input");
  require(site.entries.ndim() == 2, "the site is not laid out as adapters are");
  AdaptArgs a = adapt_args(site, width);
  a.y = rows_of(y, width, capacity, "y"), a.x = x ? rows_of(*x, depth, capacity, "x") : Rows{}, a.ids = ids ? hold(*ids) : nullptr;
  auto tiles = std::make_shared<std::vector<AdaptTile>>();

  auto plan = [=, slot = hold(slots), entries = (const AdapterEntry*)hold(site.entries), slot_count = (long)site.entries.shape(0),
               pool_lines = (long)site.pool.size() / kAdapterLine, threads = machine_->pool.threads()] {
    const long count = in_range(rows->value, 0, capacity, "the row count");
    const long tallest = std::clamp((count / (4 * threads) + 5) / 6 * 6, 6L, kAdapterRows);
    tiles->clear();
    for (long row = 0, end; row < count; row = end) {
      for (end = row + 1; end < count && slot[end] == slot[row];) end++;
      if (in_range(slot[row], -1, slot_count - 1, "an adapter slot") < 0) continue;
      const AdapterEntry* entry = entries + slot[row];
      if (!check_entry(*entry, a, depth, pool_lines)) continue;
      const long columns = a.ids ? kAdapterColumns : columns_of_a_tile(*entry);
      if (width <= columns) {
        for (long first = row; first < end; first += tallest) tiles->push_back({entry, first, std::min(tallest, end - first), 0, width});
        continue;
      }
      // Each piece of a wide site makes h again, which is little beside its share of UP.
      for (long p = 0, start = 0; p < kAdapterParts; start += a.widths[p++]) {
        const long step = entry->parts[p].start < 0 ? columns : kAdapterColumns;
        for (long column = start; column < start + a.widths[p]; column += step)
          for (long first = row; first < end; first += kAdapterRows)
            tiles->push_back({entry, first, std::min(kAdapterRows, end - first), column, std::min(column + step, start + a.widths[p])});
      }
    }
    return (long)tiles->size();
  };
  stages_.push_back({"adapt", plan, [=, kernel = kernels_->adapt](long tile, float* scratch) { kernel(a, (*tiles)[tile], scratch); }});
}

void Program::activate(Count rows, Matrix y, Activation activation, bool gated, Matrix out) {
  const long capacity = y.shape(0), width = out.shape(1);
  const ActivateArgs a = {rows_of(y, width * (gated ? 2 : 1), capacity, "y"), rows_of(out, width, capacity, "out"), width, activation, gated};
  add_by_row("activate", rows, capacity, [](long) {}, [a, kernel = kernels_->activate](long row) { kernel(a, row); });
}

void Program::scale_routes(Count rows, IndexRows experts, Matrix weights, Dense<float> scales, Matrix out) {
  const long capacity = out.shape(0), count = scales.size();
  const RouteRows routes = route_rows(experts, weights, capacity);
  const Rows scaled = rows_of(out, routes.top_k, capacity, "out");
  add_by_row("scale routes", rows, capacity, [](long) {}, [=, scales = hold(scales)](long row) {
    for (long k = 0; k < routes.top_k; k++) {
      const long expert = routes.experts[row * routes.experts_stride + k];  // known only now, so it cannot be checked before the run
      row_of(scaled, row)[k] = expert >= 0 && expert < count ? row_of(routes.weights, row)[k] * scales[expert] : 0.f;
    }
  });
}

void Program::sample(Matrix logits, Dense<double, 2> settings, Indices edit_starts, Indices edit_ids,
                     Dense<float> edit_offsets, Dense<bool> edit_repeated, Indices out) {
  const long count = out.size(), vocabulary = logits.shape(1), edits = edit_ids.size();
  require((long)settings.shape(0) == count && settings.shape(1) == kSettings && (long)edit_starts.size() == count + 1,
          "each row needs its settings and an edit range");
  require((long)edit_offsets.size() == edits && (long)edit_repeated.size() == edits, "the edit arrays differ in length");
  scratch_floats_ = std::max(scratch_floats_, 3 * vocabulary + kScratchFloats);
  const Rows rows = rows_of(logits, vocabulary, count, "logits");
  const int32_t *starts = hold(edit_starts), *ids = hold(edit_ids);

  auto plan = [=] {
    all_below(starts, count + 1, edits + 1, "an edit start");
    all_below(ids, edits, vocabulary, "an edited token");
    for (long row = 0; row < count; row++) in_range(starts[row + 1] - starts[row], 0, vocabulary, "an edit count");
    return count;
  };
  auto run = [=, kernel = kernels_->sample, settings = hold(settings), offsets = hold(edit_offsets),
              repeated = hold(edit_repeated), out = hold(out)](long row, float* scratch) {
    const double* s = settings + row * kSettings;
    const long first = starts[row];
    out[row] = kernel({rows.data + row * rows.stride, vocabulary, (float)s[0], (float)s[2], (float)s[3], (float)s[4],
                       (long)s[1], s[5], starts[row + 1] - first, ids + first, offsets + first, repeated + first},
                      scratch);
  };
  stages_.push_back({"sample", plan, run});
}

void Program::score(Matrix logits, Indices tokens, Dense<float> logprobs, Dense<int32_t, 2> top_ids,
                    Dense<float, 2> top_logprobs) {
  const long count = tokens.size(), vocabulary = logits.shape(1);
  const long wanted = in_range(top_ids.shape(1), 0, vocabulary, "the number of alternatives");
  require((long)logprobs.size() == count && (long)top_ids.shape(0) == count && (long)top_logprobs.shape(0) == count &&
              (long)top_logprobs.shape(1) == wanted,
          "each row needs room for its scores");
  const Rows rows = rows_of(logits, vocabulary, count, "logits");
  const int32_t* chosen = hold(tokens);
  auto plan = [=] {
    all_below(chosen, count, vocabulary, "a scored token");
    return count;
  };
  auto run = [=, kernel = kernels_->score, logprobs = hold(logprobs), ids = hold(top_ids), top = hold(top_logprobs)](long row, float*) {
    kernel({rows.data + row * rows.stride, vocabulary, chosen[row], wanted, logprobs + row, ids + row * wanted, top + row * wanted});
  };
  stages_.push_back({"score", plan, run});
}

}  // namespace tokenloom
