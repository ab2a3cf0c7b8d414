// The Python face of the CPU kernels. _native.pyi describes it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"
#include "scale_search.h"

using namespace tokenloom;

namespace {

// A converted argument would be a private copy, which a later run would neither read nor write.
template <class... Arguments>
void define_op(nb::class_<Program>& program, const char* name, void (Program::*op)(Arguments...)) {
  program.def(name, op, ((void)sizeof(Arguments), nb::arg().noconvert())...);
}

template <class Record, class... Fields>
void define_record(nb::module_& module, const char* name) {
  nb::class_<Record>(module, name).def(nb::init<Fields...>(), ((void)sizeof(Fields), nb::arg().noconvert())...);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a worker exits with its model still loaded

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Path& path : runnable_paths()) names.push_back(path.name);
    return names;
  });

  module.def("search_scales", &search_scales, nb::call_guard<nb::gil_scoped_release>());

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("clamped_swiglu", Activation::clamped_swiglu)
      .value("relu", Activation::relu);

  nb::enum_<PoolingMode>(module, "PoolingMode")
      .value("cls", PoolingMode::cls)
      .value("max", PoolingMode::max)
      .value("mean", PoolingMode::mean)
      .value("mean_sqrt_len_tokens", PoolingMode::mean_sqrt_len_tokens)
      .value("weightedmean", PoolingMode::weightedmean)
      .value("lasttoken", PoolingMode::lasttoken);

  nb::enum_<Levels>(module, "Levels").value("integer", Levels::integer).value("codebook", Levels::codebook).value("e4m3", Levels::e4m3);
  nb::enum_<Steps>(module, "Steps").value("none", Steps::none).value("span", Steps::span).value("row", Steps::row).value("static", Steps::fixed).value("fine", Steps::fine).value("run", Steps::run).value("split", Steps::split).value("bfloat16", Steps::bf16).value("bounded", Steps::bounded);

  nb::enum_<DType>(module, "ScaleType").value("float16", DType::f16).value("int8", DType::i8).value("float8_e4m3fn", DType::f8).value("float8_e8m0fnu", DType::e8m0).value("uint8", DType::nibbles);

  define_record<BlockArrays, DType, bool, std::optional<Array>, std::optional<Array>, long>(module, "BlockArrays");
  define_record<Rounding, Steps, float, float>(module, "Rounding");
  define_record<CodedWeight, Dense<uint8_t, 2>, std::variant<Array, BlockArrays>, std::optional<Dense<uint8_t, 3>>, Dense<float>, int, Levels, long, Rounding>(module, "CodedWeight");
  define_record<CacheArrays, Array, Array, std::optional<Dense<float, 4>>, std::optional<Dense<float, 3>>>(module, "CacheArrays");
  define_record<AdapterSite, Indices, Array, Array, std::vector<long>, long>(module, "AdapterSite");
  define_record<RemapArrays, Indices, Dense<float>, Dense<float>>(module, "RemapArrays");
  define_record<ExpertMatrix, std::optional<Array>, std::optional<CodedWeight>, std::optional<Dense<float>>, std::optional<RemapArrays>>(module, "ExpertMatrix");
  define_record<ExpertGroup, std::vector<ExpertMatrix>, long, long, bool, bool>(module, "ExpertGroup");

  nb::class_<RowCount>(module, "RowCount").def(nb::init<long>()).def_rw("value", &RowCount::value);

  nb::class_<Machine>(module, "Machine")
      .def("__init__",
           [](Machine* self, const std::string& name, long threads) {
             if (threads < 1) throw std::invalid_argument("a machine needs at least one thread");
             new (self) Machine(path_named(name), threads);
           })
      .def("time_stages",
           [](Machine& self, bool on) {
             std::vector<std::tuple<std::string, double, double, double>> rows;
             for (const auto& [name, seconds, cost] : self.pool.time_stages(on)) rows.emplace_back(name, seconds, cost.bytes, cost.operations);
             return rows;
           })
      .def("skip_repeats", [](Machine& self, bool on) { self.pool.skip_repeats(on); })
      .def("idle", [](Machine& self) { self.pool.idle(); })
      .def_prop_ro("has_unit", [](const Machine& self) { return self.unit != nullptr; })
      .def_prop_ro("panel_width", [](const Machine& self) { return self.kernels.panel_width; });

  nb::class_<Program> program(module, "Program");
  program.def(nb::init<std::shared_ptr<Machine>>()).def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());
  define_op(program, "embed", &Program::embed);
  define_op(program, "add", &Program::add);
  define_op(program, "scale", &Program::scale);
  define_op(program, "norm", &Program::norm);
  define_op(program, "linear", &Program::linear);
  define_op(program, "make_words", &Program::make_words);
  define_op(program, "coded_embed", &Program::coded_embed);
  define_op(program, "coded_linear", &Program::coded_linear);
  define_op(program, "remap", &Program::remap);
  define_op(program, "rotary", &Program::rotary);
  define_op(program, "attention", &Program::attention);
  define_op(program, "packed_attention", &Program::packed_attention);
  define_op(program, "pool", &Program::pool);
  define_op(program, "join", &Program::join);
  define_op(program, "gather", &Program::gather);
  define_op(program, "adapt", &Program::adapt);
  define_op(program, "activate", &Program::activate);
  define_op(program, "route", &Program::route);
  define_op(program, "route_in_groups", &Program::route_in_groups);
  define_op(program, "linear_heads", &Program::linear_heads);
  define_op(program, "latent_rotary", &Program::latent_rotary);
  define_op(program, "mix_experts", &Program::mix_experts);
  define_op(program, "scale_routes", &Program::scale_routes);
  define_op(program, "convolve", &Program::convolve);
  define_op(program, "scan", &Program::scan);
  define_op(program, "gate", &Program::gate);
  define_op(program, "sample", &Program::sample);
  define_op(program, "score", &Program::score);
}
