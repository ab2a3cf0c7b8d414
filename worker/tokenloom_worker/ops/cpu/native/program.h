// A list of op calls that runs without the GIL, any number of times, on changing row counts and indices.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <variant>

#include "dispatch.h"
#include "thread_pool.h"

namespace tokenloom {

namespace nb = nanobind;

using Array = nb::ndarray<nb::device::cpu>;
using Matrix = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
template <class T, size_t N = 1>
using Dense = nb::ndarray<T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;
using Indices = Dense<int32_t>;
using IndexRows = nb::ndarray<int32_t, nb::ndim<2>, nb::device::cpu>;

// What a block format has in place of an array of scales, since those lie among its codes.
struct BlockArrays {
  DType scale_dtype;
  bool mins;
  std::optional<Array> super_scales, super_mins;
  long super_group;  // 0 for all inputs
};

// A quantized weight, as ops/cpu/packing.py lays it out.
struct CodedWeight {
  Dense<uint8_t, 2> codes;
  std::variant<Array, BlockArrays> scales;
  std::optional<Dense<uint8_t, 3>> zeros;
  Dense<float> codebook;
  int bits;
  Levels levels;
  long group;
  Rounding rounding;
};

struct CacheArrays {
  Array keys, values;  // an e4m3 cache comes as unsigned bytes; a latent cache's values are a view of its keys
  std::optional<Dense<float, 4>> token_steps;
  std::optional<Dense<float, 3>> static_steps;
};

// A `Site` of ops/adapters.py. `type` is any array of its matrices' type.
struct AdapterSite {
  Indices pool;
  Array entries;  // [slots, fields], or for experts [experts, slots, fields]
  Array type;
  std::vector<long> widths;
  long first;
};

struct RemapArrays {
  Indices order;
  Dense<float> shift, factor;
};

// It has either panels of floats, or codes.
struct ExpertMatrix {
  std::optional<Array> panels;
  std::optional<CodedWeight> codes;
  std::optional<Dense<float>> bias;
  std::optional<RemapArrays> remap;
};

struct ExpertGroup {
  std::vector<ExpertMatrix> matrices;
  long width, depth;
  bool gated, on_unit;
};

// How many of a buffer's rows are in use. It is read each time the program runs.
struct RowCount { long value; };
using Count = std::shared_ptr<RowCount>;

// Memory for what one stage hands to the next. Runs take turns. It may move until a run starts.
struct Workspace {
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> lines;
  char* start = nullptr;

  void reserve(long bytes) {
    if ((long)lines.size() * 64 < bytes) lines = std::vector<Line>(bytes / 64 + 1);
    start = (char*)lines.data();
  }
};

struct Machine {
  Machine(const Path& path, long threads) : kernels(*path.kernels), unit(path.unit), pool(threads) {}
  const Kernels& kernels;
  const UnitKernels* unit;  // may be null
  ThreadPool pool;
  Workspace workspace;     // rounded activations, or parts of an attention
  Workspace expert_space;  // apart, since the stage that sums the experts' results may also round for the next matmul
};

// Shapes are checked when an op is added, and indices at the start of each run.
class Program {
 public:
  explicit Program(std::shared_ptr<Machine> machine) : machine_(machine), kernels_(&machine->kernels) {}

  void embed(Count rows, Indices ids, Array panels, long entries, std::optional<Matrix> residual, Matrix out);
  void add(Count rows, Matrix x, Matrix update, Matrix out);
  void scale(Count rows, Matrix x, double factor, double cap, Matrix out);
  void norm(Count rows, Matrix x, Dense<float> weight, std::optional<Dense<float>> bias, double eps, bool center,
            long size, Matrix out);
  void linear(Count rows, Matrix x, Array panels, std::optional<Dense<float>> bias, Activation activation, bool gated,
              std::optional<Matrix> residual, bool on_unit, Matrix out);
  void make_words(Array panels, Dense<float, 3> scales);
  void coded_embed(Count rows, Indices ids, CodedWeight table, long entries, std::optional<Matrix> residual, Matrix out);
  void coded_linear(Count rows, Matrix x, CodedWeight weight, std::optional<Dense<float>> bias, Activation activation,
                    bool gated, std::optional<Matrix> residual, Matrix out);
  void remap(Count rows, Matrix x, Indices order, Dense<float> shift, Dense<float> factor, Matrix out);
  void rotary(Count rows, Matrix qkv, std::optional<Indices> positions, std::optional<Indices> slots, std::optional<Matrix> table,
              CacheArrays arrays, Matrix queries);
  void attention(Count sequences, std::optional<Dense<float>> sinks, Matrix queries, CacheArrays arrays, Indices query_counts, Indices key_counts,
                 Indices block_starts, Indices block_ids, std::optional<Indices> open_counts, double scale,
                 std::optional<long> window, std::optional<Dense<float>> slopes, double cap, bool on_unit, Matrix out);
  void packed_attention(Count texts, Matrix qkv, Indices starts, Indices lengths, std::optional<Indices> positions, std::optional<Matrix> table,
                        long head_size, double scale, bool causal, std::optional<long> window, double cap, std::optional<Matrix> biases, Matrix out);
  void pool(Count texts, Matrix x, Indices starts, Indices counts, Indices positions, std::vector<PoolingMode> modes, Matrix out);
  void join(Count rows, std::vector<Matrix> parts, Matrix out);
  void gather(Count rows, Matrix x, Indices indices, Matrix out);
  void adapt(Count rows, Matrix y, std::optional<Matrix> x, std::optional<Indices> ids, Indices slots, AdapterSite site);
  void activate(Count rows, Matrix y, Activation activation, bool gated, Matrix out);
  void route(Count rows, Matrix logits, bool renormalize, double scale, IndexRows experts, Matrix weights);
  void route_in_groups(Count rows, Matrix logits, Dense<float> bias, long groups, long chosen_groups, bool renormalize, double scale,
                       IndexRows experts, Matrix weights);
  void linear_heads(Count rows, Matrix x, ExpertGroup group, long inputs, std::optional<Indices> slots, std::optional<AdapterSite> site, Matrix out);
  void latent_rotary(Count rows, Matrix absorbed, Matrix queries, Matrix keys, std::optional<Indices> positions, Indices slots, Matrix table,
                     CacheArrays arrays, Matrix out);
  void mix_experts(Count rows, Matrix x, IndexRows experts, Matrix weights, long first, ExpertGroup mlp_in, ExpertGroup mlp_out,
                   Activation activation, bool gated, std::optional<Indices> slots, std::optional<AdapterSite> in_site,
                   std::optional<AdapterSite> out_site, Matrix out);
  void scale_routes(Count rows, IndexRows experts, Matrix weights, Dense<float> scales, Matrix out);
  void convolve(Count runs, Matrix x, Dense<float, 2> weight, std::optional<Dense<float>> bias, Activation activation, bool gated,
                Matrix state, Indices first_rows, Indices row_counts, Indices reads, Indices writes, Matrix out);
  void scan(Count runs, Matrix x, Matrix controls, long key_heads, long key_size, Dense<float> rates, Dense<float> step_bias,
            std::optional<Dense<float>> skip, double least_step, double most_step, Matrix state, Indices first_rows,
            Indices row_counts, Indices reads, Indices writes, Matrix out);
  void gate(Count rows, Matrix x, Matrix gates, long first, Activation activation, bool sigmoid, Matrix out);
  void sample(Matrix logits, Dense<double, 2> settings, Indices edit_starts, Indices edit_ids, Dense<float> edit_offsets,
              Dense<bool> edit_repeated, Indices out);
  void score(Matrix logits, Indices tokens, Dense<float> logprobs, Dense<int32_t, 2> top_ids, Dense<float, 2> top_logprobs);

  void run() { machine_->pool.run(stages_, scratch_floats_); }

 private:
  template <class A>
  auto* hold(const A& array) {
    held_.emplace_back(array);
    return array.data();
  }
  Rows rows_of(const Matrix& matrix, long width, long capacity, const char* name);
  PackedMatrix packed(const Array& panels, long depth);
  CodedArgs coded(const CodedWeight& weight, long depth);
  CodedArgs blocked(const CodedWeight& weight, const BlockArrays& arrays, long depth);
  CodedArgs uncoded(const Array& panels, long depth, bool on_unit);
  LinearArgs weight_args(PackedMatrix weight, const std::optional<Dense<float>>& bias, Activation activation, bool gated, long width);
  RemapArgs remap_args(const Indices& order, const Dense<float>& shift, const Dense<float>& factor);
  AdaptArgs adapt_args(const AdapterSite& site, long width);
  RouteRows route_rows(const IndexRows& experts, const Matrix& weights, long capacity);
  Cache cache_of(const CacheArrays& arrays);

  struct MatmulKernels {
    decltype(Kernels::plan_linear) plan;
    decltype(Kernels::round_row) round_row;  // null if activations stay floats
    std::function<void(const CodedArgs&, long tile, float* scratch)> multiply;
  };
  MatmulKernels matmul_kernels(const CodedArgs& a) const;
  void add_matmul(Count rows, const Matrix& x, CodedArgs weight, const std::optional<Dense<float>>& bias, Activation activation,
                  bool gated, const std::optional<Matrix>& residual, const Matrix& out, long other_bytes);
  void add_by_row(const char* name, Count rows, long capacity, std::function<void(long count)> check, std::function<void(long row)> row);

  void group_args(const ExpertGroup& group, long inputs, Activation activation, std::vector<CodedArgs>& matrices, std::vector<RemapArgs>& remaps);
  struct StateIndices { Indices first_rows, row_counts, reads, writes; };  // as in ops/batch.py
  struct StateRuns;
  std::shared_ptr<StateRuns> state_runs(Count runs, const Matrix& state, long floats, const StateIndices& indices, long capacity);

  struct Projection;
  struct Mixture;
  void project(Projection& projection, const ExpertGroup& group, long inputs, Activation activation, const std::optional<AdapterSite>& site);

  std::shared_ptr<Machine> machine_;
  const Kernels* kernels_;
  std::vector<Stage> stages_;
  // The last stage that works row by row, which later ops on the same rows may join.
  struct RowChain;
  std::shared_ptr<RowChain> chain_;
  std::vector<nb::ndarray<>> held_;
  long scratch_floats_ = kScratchFloats;
};

}  // namespace tokenloom
