// Adds the ops of models that take whole texts to a program: attention without a cache, and pooling.
#include <cmath>

#include "arguments.h"

namespace tokenloom {
namespace {

// Each column is summed from the first row to the last. `position` is that of the first row in its text.
void pool_rows(PoolingMode mode, Rows x, long count, long position, long width, float* out) {
  if (mode == PoolingMode::cls || mode == PoolingMode::lasttoken || mode == PoolingMode::max) {
    std::copy_n(row_of(x, mode == PoolingMode::lasttoken ? count - 1 : 0), width, out);
    for (long row = 1; mode == PoolingMode::max && row < count; row++)
      std::transform(out, out + width, row_of(x, row), out, [](float best, float value) { return value > best || value != value ? value : best; });
    return;
  }
  std::fill_n(out, width, 0.f);
  double total = 0;
  for (long row = 0; row < count; row++) {
    const float weight = mode == PoolingMode::weightedmean ? position + row + 1 : 1;
    std::transform(out, out + width, row_of(x, row), out, [=](float sum, float value) { return sum + weight * value; });
    total += weight;
  }
  const float divisor = mode == PoolingMode::mean_sqrt_len_tokens ? std::sqrt(total) : total;
  std::transform(out, out + width, out, [=](float sum) { return sum / divisor; });
}

}  // namespace

void Program::packed_attention(Count texts, Matrix qkv, Indices starts, Indices lengths, std::optional<Indices> positions, std::optional<Matrix> table,
                               long head_size, double scale, bool causal, std::optional<long> window, double cap, std::optional<Matrix> biases, Matrix out) {
  const long capacity = qkv.shape(0), width = out.shape(1), heads = width / in_range(head_size, 1, kMaxHeadSize, "the head size");
  const long kv_heads = ((long)qkv.shape(1) - width) / (2 * head_size), rotary_size = table ? table->shape(1) : 0;
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && width == heads * head_size, "query heads must be a multiple of KV heads");
  require(rotary_size % 2 == 0 && rotary_size <= head_size, "the rotary table does not fit the head size");
  require(starts.size() == lengths.size(), "each text needs a start and a length");
  require(!positions || (long)positions->size() >= capacity, "each row needs a position");
  const long longest = biases ? ((long)biases->shape(1) + 1) / 2 : capacity, position_count = table ? table->shape(0) : 0;
  const PackedAttentionArgs a = {rows_of(qkv, width + 2 * kv_heads * head_size, capacity, "qkv"), rows_of(out, width, capacity, "out"),
                                 table ? rows_of(*table, rotary_size, positions ? 0 : capacity, "table") : Rows{},
                                 biases ? rows_of(*biases, 2 * longest - 1, heads, "the biases") : Rows{},
                                 positions ? hold(*positions) : nullptr, heads, kv_heads, head_size, rotary_size, longest,
                                 in_range(window.value_or(1 << 30), 1, 1 << 30, "the window"), (float)scale, (float)cap, causal};
  auto tiles = std::make_shared<std::vector<PackedTile>>();

  auto plan = [=, most = (long)starts.size(), starts = hold(starts), lengths = hold(lengths)] {
    tiles->clear();
    for (long text = 0, count = in_range(texts->value, 0, most, "the text count"); text < count; text++) {
      const long start = in_range(starts[text], 0, capacity, "a text's start");
      const long length = in_range(lengths[text], 0, std::min(longest, capacity - start), "a text's length");
      if (rotary_size && a.positions) all_below(a.positions + start, length, position_count, "a position");
      for (long head = 0; head < heads; head++)
        for (long query = 0; query < length; query += kPackedQueries) tiles->push_back({start, length, query, std::min(kPackedQueries, length - query), head});
    }
    return (long)tiles->size();
  };
  auto cost = [=] {
    Cost total = {};
    for (const PackedTile& tile : *tiles) total.operations += (causal ? 2.0 : 4.0) * tile.queries * std::min(tile.length, 2 * a.window) * head_size;
    return total;
  };
  stages_.push_back({"packed attention", plan, [=, kernel = kernels_->packed_attention](long tile, float* scratch) { kernel(a, (*tiles)[tile], scratch); }, cost});
}

void Program::pool(Count texts, Matrix x, Indices starts, Indices counts, Indices positions, std::vector<PoolingMode> modes, Matrix out) {
  const long capacity = x.shape(0), width = x.shape(1), most = starts.size();
  require((long)counts.size() == most && (long)positions.size() == most, "each text needs a start, a count and a position");
  const Rows from = rows_of(x, width, capacity, "x"), to = rows_of(out, width * modes.size(), most, "out");
  const int32_t *start = hold(starts), *count = hold(counts);
  auto plan = [=] {
    for (long text = 0; text < in_range(texts->value, 0, most, "the text count"); text++)
      in_range(count[text], 1, capacity - in_range(start[text], 0, capacity, "a text's start"), "a text's row count");
    return texts->value;
  };
  auto run = [=, position = hold(positions)](long text, float*) {
    for (size_t i = 0; i < modes.size(); i++)
      pool_rows(modes[i], {row_of(from, start[text]), from.stride}, count[text], position[text], width, row_of(to, text) + i * width);
  };
  stages_.push_back({"pool", plan, run});
}

}  // namespace tokenloom
