// A causal convolution of each channel over a sequence's tokens, and the gate that follows a mixer.
//
// Layout. The weight is [taps, channels], the oldest token's tap first. A state is the last inputs, [taps - 1, channels].
//
// Order. An output is one chain of multiply-adds over its taps, from the bias and the oldest input on.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

constexpr long kUsualTaps = 4;

// `Usual` is the convolution of a delta net or of Mamba-2, whose loop then has nothing left to decide.
template <bool Usual>
TL_INLINE void convolve_row(const ConvolveArgs& a, long row, long first, long width, float* const* ring) {
  const long taps = Usual ? kUsualTaps : a.taps, channels = a.channels;
  const bool gated = !Usual && a.gated;
  const Activation activation = Usual ? Activation::silu : a.activation;
  const float *x = a.x.data + row * a.x.stride + first, *weight = a.weight + first, *bias = a.bias ? a.bias + first : nullptr;
  float *out = a.out.data + row * a.out.stride + first, *window[kMaxTaps], sums[kConvolvedChannels];
  for (long j = 0; j < taps; j++) window[j] = ring[j];
  for_vectors(width, [&](long i, long count) __attribute__((always_inline)) {
    __builtin_prefetch(x + 2 * a.x.stride + i), __builtin_prefetch(out + 2 * a.out.stride + i, 1);  // rows lie far apart
    Vec input = load_up_to(x + i, count), sum = bias ? load_up_to(bias + i, count) : Vec{};
    if (gated) input *= load_up_to(x + 2 * channels + i, count);
    for (long j = 0; j < taps - 1; j++) sum = madd(load_up_to(weight + j * channels + i, count), load(window[j] + i), sum);
    sum = madd(load_up_to(weight + (taps - 1) * channels + i, count), input, sum);
    store(window[taps - 1] + i, input), store(sums + i, sum);
  });
  for_vectors(width, [&](long i, long count) __attribute__((always_inline)) {  // apart, so that its long chains overlap
    const Vec sum = activate(activation, load(sums + i));
    store_up_to(out + i, gated ? sum * load_up_to(x + channels + i, count) : sum, count);
  });
}

// Channels `first` to `first + kConvolvedChannels` of one sequence. Its last inputs are kept in a ring in the scratch.
void convolve(const ConvolveArgs& a, const StateRun& run, long first, float* scratch) {
  const long width = lesser(kConvolvedChannels, a.channels - first), kept = a.taps - 1;
  float* window[kMaxTaps];  // oldest first
  memset(scratch, 0, a.taps * kConvolvedChannels * sizeof(float));
  for (long j = 0; j < a.taps; j++) window[j] = scratch + j * kConvolvedChannels;
  for (long j = 0; j < kept && run.source; j++) memcpy(window[j], run.source + j * a.channels + first, width * sizeof(float));

  for (long row = run.first; row < run.first + run.count; row++) {
    if (a.taps == kUsualTaps && a.activation == Activation::silu && !a.gated) convolve_row<true>(a, row, first, width, window);
    else convolve_row<false>(a, row, first, width, window);
    float* const oldest = window[0];
    for (long j = 0; j < kept; j++) window[j] = window[j + 1];
    window[kept] = oldest;
    if (const long slot = a.state.writes[row]; slot >= 0)
      for (long j = 0; j < kept; j++) memcpy(a.state.data + slot * a.state.stride + j * a.channels + first, window[j], width * sizeof(float));
  }
}

void gate(const GateArgs& a, long row) {
  const float *x = a.x.data + row * a.x.stride, *gates = a.gates.data + row * a.gates.stride;
  for (long i = 0; i < a.width; i += kLanes) {
    const Vec value = a.shared ? splat(*gates) : load_up_to(gates + i, a.width - i);
    const Vec factor = a.sigmoid ? sigmoid(value) : activate(a.activation, value);
    store_up_to(a.out.data + row * a.out.stride + i, load_up_to(x + i, a.width - i) * factor, a.width - i);
  }
}

}  // namespace
}  // namespace tokenloom
