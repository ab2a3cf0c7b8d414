// Adds the ops of recurrent layers to a program. A tile is one run of rows in one head, or in one range of channels.
#include "arguments.h"

namespace tokenloom {

struct Program::StateRuns {
  StateSlots slots;
  std::vector<StateRun> runs;
  long rows = 0;               // in all of them
  std::function<void()> plan;  // checks the indices, and lists the runs
};

std::shared_ptr<Program::StateRuns> Program::state_runs(Count runs, const Matrix& state, long floats, const StateIndices& indices, long capacity) {
  const long most = indices.first_rows.size(), slots = state.shape(0);
  require((long)indices.row_counts.size() == most && (long)indices.reads.size() == most, "each run needs a first row, a row count and a slot to read");
  require((long)indices.writes.size() >= capacity, "each row needs a slot to write");
  const Rows memory = rows_of(state, floats, slots, "the state");
  auto result = std::make_shared<StateRuns>();
  result->slots = {memory.data, memory.stride, hold(indices.writes)};
  result->plan = [=, own = result.get(), first_rows = hold(indices.first_rows), row_counts = hold(indices.row_counts), reads = hold(indices.reads)] {
    own->runs.clear(), own->rows = 0;
    for (long i = 0, listed = in_range(runs->value, 0, most, "the run count"); i < listed; i++) {
      if (!row_counts[i]) continue;
      const long first = in_range(first_rows[i], 0, capacity, "a first row"), count = in_range(row_counts[i], 0, capacity - first, "a row count");
      const long read = in_range(reads[i], -1, slots - 1, "a slot to read");
      for (long row = first; row < first + count; row++) in_range(own->slots.writes[row], -1, slots - 1, "a slot to write");
      own->runs.push_back({first, count, read < 0 ? nullptr : row_of(memory, read)});
      own->rows += count;
    }
  };
  return result;
}

void Program::convolve(Count runs, Matrix x, Dense<float, 2> weight, std::optional<Dense<float>> bias, Activation activation, bool gated,
                       Matrix state, Indices first_rows, Indices row_counts, Indices reads, Indices writes, Matrix out) {
  const long capacity = x.shape(0), taps = in_range(weight.shape(0), 2, kMaxTaps, "the tap count"), channels = weight.shape(1);
  require((long)x.shape(1) >= channels * (gated ? 3 : 1), "x has too few columns for these channels");
  require(!bias || (long)bias->size() == channels, "each channel needs a bias");
  const auto listed = state_runs(runs, state, (taps - 1) * channels, {first_rows, row_counts, reads, writes}, capacity);
  const ConvolveArgs a = {rows_of(x, x.shape(1), capacity, "x"), rows_of(out, channels, capacity, "out"), listed->slots,
                          hold(weight), bias ? hold(*bias) : nullptr, channels, taps, activation, gated};
  const long parts = (channels + kConvolvedChannels - 1) / kConvolvedChannels;
  auto plan = [=] { return listed->plan(), (long)listed->runs.size() * parts; };
  auto run = [=, kernel = kernels_->convolve](long tile, float* scratch) { kernel(a, listed->runs[tile / parts], tile % parts * kConvolvedChannels, scratch); };
  auto cost = [=] { return Cost{4.0 * listed->runs.size() * (taps - 1) * channels, 2.0 * listed->rows * taps * channels}; };
  stages_.push_back({"convolve", plan, run, cost});
}

void Program::scan(Count runs, Matrix x, Matrix controls, long key_heads, long key_size, Dense<float> rates, Dense<float> step_bias,
                   std::optional<Dense<float>> skip, double least_step, double most_step, Matrix state, Indices first_rows,
                   Indices row_counts, Indices reads, Indices writes, Matrix out) {
  const bool delta = !skip;
  const long capacity = x.shape(0), heads = rates.size(), width = out.shape(1), controlling = heads * (delta ? 2 : 1);
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0 && width % heads == 0, "heads must divide the output, and key heads the heads");
  require((long)step_bias.size() == heads && (delta || (long)skip->size() == heads), "each head needs a rate, a step bias and perhaps a skip");
  require((long)controls.shape(1) >= controlling, "the controls have too few columns for these heads");
  const long value_size = in_range(width / heads, 1, kMaxHeadSize, "the value size"), floats = in_range(key_size, 1, kMaxHeadSize, "the key size") * width;
  const auto listed = state_runs(runs, state, floats, {first_rows, row_counts, reads, writes}, capacity);
  Rows last_columns = rows_of(controls, controls.shape(1), capacity, "the controls");
  last_columns.data += controls.shape(1) - controlling;
  const ScanArgs a = {rows_of(x, 2 * key_heads * key_size + width, capacity, "x"), last_columns, rows_of(out, width, capacity, "out"), listed->slots,
                      hold(rates), hold(step_bias), delta ? nullptr : hold(*skip), heads, key_heads, key_size, value_size, least_step, most_step, delta};
  // A long run is far more work than a decoded token, so every thread's share of the tiles gets some heads of each.
  auto plan = [=] { return listed->plan(), (long)listed->runs.size() * heads; };
  auto run = [=, kernel = kernels_->scan](long tile, float* scratch) {
    const long count = listed->runs.size();
    kernel(a, listed->runs[tile % count], tile / count, scratch);
  };
  auto cost = [=] { return Cost{4.0 * listed->runs.size() * floats, (delta ? 7.0 : 5.0) * listed->rows * floats}; };
  stages_.push_back({"scan", plan, run, cost});
}

void Program::gate(Count rows, Matrix x, Matrix gates, long first, Activation activation, bool sigmoid, Matrix out) {
  const long capacity = x.shape(0), width = x.shape(1);
  Rows own = rows_of(gates, gates.shape(1), capacity, "the gates");
  const bool shared = gates.shape(1) == 1;
  own.data += in_range(first, 0, shared ? 0 : (long)gates.shape(1) - width, "the first gate");
  const GateArgs a = {rows_of(x, width, capacity, "x"), own, rows_of(out, width, capacity, "out"), width, activation, sigmoid, shared};
  add_by_row("gate", rows, capacity, [](long) {}, [a, kernel = kernels_->gate](long row) { kernel(a, row); });
}

}  // namespace tokenloom
