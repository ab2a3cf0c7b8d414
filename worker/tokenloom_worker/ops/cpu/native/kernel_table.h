// What a kernel is given, and the table of kernels that each instruction set fills in.
//
// Activations are float32 and row-major. Only weights and the KV cache have narrower forms.
// The kernels trust these records: program.cpp checks every shape and index first.
#pragma once

#include <cstdint>

namespace tokenloom {

enum class DType { f32, f16, bf16, i16, i8, f8, e8m0, nibbles };  // the last two are only for the scales of block formats
enum class Levels { integer, codebook, e4m3 };
// Fine is by span, to 14 bits, and run is to 16. A matrix unit takes split, by row to 16 bits, and bf16. For bounded see bounded.h.
enum class Steps { none, span, row, fixed, fine, run, split, bf16, bounded };
enum class PoolingMode { cls, max, mean, mean_sqrt_len_tokens, weightedmean, lasttoken };
enum class Activation { none, silu, gelu, gelu_tanh, relu, clamped_swiglu };

constexpr long kKeyGroup = 16;          // a KV block holds a multiple of this many tokens
constexpr long kKeySpan = 64, kKeySegment = 256;  // see attention_tile.h
constexpr long kInputSpan = 32, kInputRun = 256;  // activations that are rounded together
constexpr long kInputStrip = kInputSpan / 2;
constexpr long kMaxTileRows = 12;       // in a register tile
constexpr long kMaxHeadSize = 576;
constexpr long kMaxAttentionRows = 96;  // query tokens times group size, in one attention tile
constexpr long kLatentRows = 48;        // the same in latent attention, whose long rows must stay in L2
constexpr long kPackedQueries = 128;    // in one tile of packed attention
constexpr long kMaxExperts = 2048;      // that a router with groups chooses from
constexpr long kScratchFloats = 1 << 19;
constexpr long kAdapterLine = 16, kAdapterPanel = 16, kAdapterParts = 3;  // as in ops/adapters.py
constexpr long kAdapterRows = 48;                                         // in one tile
constexpr long kMaxTaps = 16, kConvolvedChannels = 512;                   // the second in one tile

struct Rows {
  float* data;
  long stride;
};

// A [width, depth] weight cut into panels of `Kernels::panel_width` outputs; see linear.h.
struct PackedMatrix {
  const void* data;
  DType dtype;
  long panels, depth, panel_bytes;
};

struct LinearArgs {
  Rows x, residual, out;  // residual.data may be null
  PackedMatrix weight;
  const float* bias;  // in panel order; may be null
  long width;
  Activation activation;
  bool gated;
  // Chosen by `plan_linear` for each run. They decide who computes a value, never the value.
  long rows = 0, block_rows = 0, tile_panels = 0, streams = 1;
};

// What a block format has beyond a `Coding`; see block_codes.h.
struct Blocks {
  long span_bytes;  // of one panel; 0 for any other format
  bool mins;
  const void *super_scales, *super_mins;  // each may be null
  DType super_dtype;
  long super_spans, supers;  // spans in a super group, and super groups in a row
  // A code is read as a byte, through `table` if it has a codebook. Its level is (byte - middle) * unit.
  uint8_t table[16];
  int middle;
  float unit;
};

// These two are the records of ops/codes.py, with the arrays that go with them; see coded.h.
struct Coding {
  int bits;
  Levels levels;
  const float* codebook;  // the 16 levels of 4-bit codes
  long group, groups;
  const void* scales;
  DType scale_dtype;
  const uint8_t* zeros;  // may be null
  Blocks blocks = {};
};

struct Rounding {
  Steps steps;
  float step, outliers;  // a threshold of 0 is none
};

template <class Value>
struct RoundedSpan {
  Value values[kInputSpan];
  float step;
  int32_t opening;  // of the dot products of the run that starts here: what the codes' middle takes from them
  int32_t total;    // of the span's values; with a step for each run, of the products of the run's pairs (winograd.h)
};

// The same for a block format, whose groups are one strip or two. A group's first strip has its three numbers.
template <class Value>
struct RoundedStrip {
  Value values[kInputStrip];
  float step;
  int32_t opening;
  float negated_total;  // of the group's inputs, as rounded
};

struct CodedArgs : LinearArgs {
  Coding coding;
  Rounding rounding;
  char* const* workspace;  // for the rounded activations; it may move until the run starts
};

struct EmbedArgs {
  PackedMatrix table;
  const int32_t* ids;
  Rows residual, out;
};

struct ScaleArgs {
  Rows x, out;
  long width;
  float factor, cap;  // a cap of 0 is none
};

struct RemapArgs {
  const int32_t* order;
  const float *shift, *factor;
  long width;
};

struct NormArgs {
  Rows x, out;
  const float *weight, *bias;  // bias may be null
  long width, normed, size;  // the first `normed` columns are normalized `size` at a time, and the rest copied
  float eps;
  bool center;
};

// keys: [blocks, heads, head_size, block_size]; values: [blocks, heads, block_size, head_size].
struct Cache {
  void *keys, *values;
  DType dtype;
  long heads, head_size, block_size;
  // An 8-bit cache has one of these, and an int16 one the first: [blocks, heads, 2, block_size], or [2, heads, head_size].
  float *token_steps, *static_steps;
  long key_size = 0;  // if set, it is a latent cache: keys are this long, and their first `head_size` elements are the values
};

struct RotaryArgs {
  Rows qkv, queries;
  Cache cache;
  const int32_t *positions, *slots;  // without positions, the table has a row for each token; without slots, qkv has only queries
  Rows table;  // [positions, rotary_size]: cosines, then sines
  long rotary_size, query_heads;
};

struct LatentRotaryArgs {
  Rows absorbed, queries, keys, out, table;
  Cache cache;
  const int32_t *positions, *slots;  // as in `RotaryArgs`
  long heads, query_size;
};

struct AttentionArgs {
  Rows queries, out;
  Cache cache;
  long group;  // query heads per KV head
  float scale, cap;  // a cap of 0 is none
  long window;  // how many keys a token sees, its own among them
  const float* slopes;  // ALiBi, by query head; may be null
  char* const* workspace;  // for the parts; it may move until the run starts
  const float* sinks = nullptr;  // by query head
};

// A part is what one row has summed over some keys: the values, padded, and then its peak and total in a last line.
static constexpr long part_floats(long head_size) { return (head_size + 15) / 16 * 16 + 16; }

// Consecutive tokens of one sequence, against one KV head, for some of that head's query heads.
struct AttentionTile {
  const int32_t* blocks;
  long first_row, tokens, first_key_count, kv_head, first_head, heads;
  long open_count;  // keys that every token sees
  long first_key, end_key;
  long parts;  // where in the workspace its [segments, rows] parts go; -1 if it has all keys and writes the result
};

// The `PackedRule` of ops/pooling.py, with its arrays. The table and the positions are as in `RotaryArgs`.
struct PackedAttentionArgs {
  Rows qkv, out, table, biases;  // the last two may be null
  const int32_t* positions;
  long heads, kv_heads, head_size, rotary_size, longest, window;
  float scale, cap;  // a cap of 0 is none
  bool causal;
};

// Consecutive queries of one head, in the text that has `length` rows from `first_row` on.
struct PackedTile {
  long first_row, length, first_query, queries, head;
};

// The fields of ops/adapters.py.
struct AdapterEntry {
  int32_t base, down, inner, inputs, scale, shift;
  struct { int32_t up, start, rank; } parts[kAdapterParts];
  int32_t spare;
};

struct AdaptArgs {
  Rows y, x;           // x.data may be null
  const int32_t* ids;  // in place of x; may be null
  long first;
  const int32_t* pool;
  DType dtype;
  long widths[kAdapterParts];
};

// Consecutive rows of one slot. The first column starts a panel of its part.
struct AdaptTile {
  const AdapterEntry* entry;
  long first_row, rows, first_column, end_column;
};

struct ActivateArgs {
  Rows y, out;
  long width;
  Activation activation;
  bool gated;
};

// The `Routes` of ops/interface.py.
struct RouteRows {
  int32_t* experts;
  long experts_stride;
  Rows weights;
  long top_k;
};

struct RouteArgs {
  Rows logits;
  RouteRows routes;
  long experts;
  bool renormalize;
  float scale;
};

struct GroupedRouteArgs : RouteArgs {
  const float* bias;
  long groups, chosen_groups;
};

struct CombineArgs {
  Rows results, out;  // a result is padded to a multiple of 16
  RouteRows routes;
  const int32_t* places;  // [rows, top_k] rows of `results`, or -1 for none
  long width;
};

struct SampleArgs {
  float* logits;  // edited in place, then restored
  long vocabulary;
  float temperature, top_p, min_p, repetition_penalty;
  long top_k;
  double uniform;
  long edits;
  const int32_t* edit_ids;
  const float* edit_offsets;
  const bool* edit_repeated;
};

struct ScoreArgs {
  const float* logits;
  long vocabulary, token, alternatives;
  float* logprob;
  int32_t* top_ids;
  float* top_logprobs;
};

// Where recurrent states are kept, a slot in each row, and which slot gets the state after each token; -1 is none.
struct StateSlots {
  float* data;
  long stride;
  const int32_t* writes;
};

// Consecutive rows of one sequence, and its state before them, which is null for zeros.
struct StateRun {
  long first, count;
  const float* source;
};

struct ConvolveArgs {
  Rows x, out;
  StateSlots state;
  const float *weight, *bias;  // the bias may be null
  long channels, taps;
  Activation activation;
  bool gated;
};

struct ScanArgs {
  Rows x, controls, out;
  StateSlots state;
  const float *rates, *step_bias, *skip;  // a delta net has no skip
  long heads, key_heads, key_size, value_size;
  double least_step, most_step;
  bool delta;
};

struct GateArgs {
  Rows x, gates, out;
  long width;
  Activation activation;
  bool sigmoid, shared;  // the first in place of the activation; the second if one gate serves the whole row
};

constexpr long kSuperGroup = 256;  // as in ops/scale_search.py

struct SearchArgs {
  const float* weights;  // [rows, depth]
  long rows, depth, bits, group;
  const float* peak_levels;
  long peak_level_count;
  float least_peak_level;
  uint8_t* codes;
  int8_t* scales;
  float* super_scales;
};

struct Kernels {
  long panel_width;
  long (*plan_linear)(LinearArgs&, long rows, long threads);  // returns the number of tiles
  void (*linear)(const LinearArgs&, long tile, float* scratch);
  void (*embed)(const EmbedArgs&, long row);
  void (*make_words)(void* panel, DType, long depth, float* scales);
  void (*coded_linear)(const CodedArgs&, long tile, float* scratch);
  void (*round_row)(const CodedArgs&, long row);
  void (*rounded_linear)(const CodedArgs&, long tile, float* scratch);
  long (*block_span_bytes)(const Coding&);
  long (*plan_blocks)(LinearArgs&, long rows, long threads);
  void (*round_blocks)(const CodedArgs&, long row);
  void (*block_linear)(const CodedArgs&, long tile, float* scratch);
  void (*coded_embed)(const CodedArgs&, long id, long row);
  void (*norm)(const NormArgs&, long row);
  void (*rotary)(const RotaryArgs&, long row);
  void (*attention)(const AttentionArgs&, const AttentionTile&, const AttentionTile& following, float* scratch);
  void (*word_attention)(const AttentionArgs&, const AttentionTile&, const AttentionTile& following, float* scratch);  // may be null
  void (*merge_attention)(const AttentionArgs&, const AttentionTile&, float* scratch);
  int32_t (*sample)(const SampleArgs&, float* scratch);  // needs 3 * vocabulary + kScratchFloats
  void (*score)(const ScoreArgs&);
  void (*adapt)(const AdaptArgs&, const AdaptTile&, float* scratch);
  void (*activate)(const ActivateArgs&, long row);
  void (*scale)(const ScaleArgs&, long row);
  void (*route)(const RouteArgs&, long row);
  void (*combine)(const CombineArgs&, long row);
  void (*route_in_groups)(const GroupedRouteArgs&, long row);
  void (*latent_rotary)(const LatentRotaryArgs&, long row);
  void (*latent_attention)(const AttentionArgs&, const AttentionTile&, const AttentionTile& following, float* scratch);
  void (*convolve)(const ConvolveArgs&, const StateRun&, long first_channel, float* scratch);
  void (*scan)(const ScanArgs&, const StateRun&, long head, float* scratch);
  void (*gate)(const GateArgs&, long row);
  void (*packed_attention)(const PackedAttentionArgs&, const PackedTile&, float* scratch);
  void (*search_scales)(const SearchArgs&);
};

// Those that multiply on a matrix unit. Weights of 16 bits are bfloat16 here, and have no groups.
struct UnitKernels {
  static constexpr long kHalfRows = 16, kStepInputs = 32, kAttentionRows = 384;
  decltype(Kernels::plan_linear) plan_linear;
  decltype(Kernels::round_row) round_row;
  decltype(Kernels::rounded_linear) rounded_linear;
  decltype(Kernels::attention) attention;
};

}  // namespace tokenloom
