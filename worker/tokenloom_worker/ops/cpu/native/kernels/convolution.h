// A causal convolution of each channel over a sequence's tokens, and the gate that follows a mixer.
//
// Layout. The weight is [taps, channels], the oldest token's tap first. A state is the last inputs, [taps - 1, channels].
//
// Order. An output is one chain of multiply-adds over its taps, from the bias and the oldest input on.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

// Channels `first` to `first + kConvolvedChannels` of one sequence. Its last inputs are kept in a ring in the scratch.
void convolve(const ConvolveArgs& a, const StateRun& run, long first, float* scratch) {
  const long width = lesser(kConvolvedChannels, a.channels - first), kept = a.taps - 1;
  float* window[kMaxTaps];  // oldest first
  memset(scratch, 0, a.taps * kConvolvedChannels * sizeof(float));
  for (long j = 0; j < a.taps; j++) window[j] = scratch + j * kConvolvedChannels;
  for (long j = 0; j < kept && run.source; j++) memcpy(window[j], run.source + j * a.channels + first, width * sizeof(float));

  for (long row = run.first; row < run.first + run.count; row++) {
    const float* x = a.x.data + row * a.x.stride + first;
    float* out = a.out.data + row * a.out.stride + first;
    for (long i = 0; i < width; i += kLanes) {
      const long left = width - i;
      Vec input = load_up_to(x + i, left), sum = a.bias ? load_up_to(a.bias + first + i, left) : Vec{};
      if (a.gated) input *= load_up_to(x + 2 * a.channels + i, left);
      store(window[kept] + i, input);
      for (long j = 0; j < a.taps; j++) sum = madd(load_up_to(a.weight + j * a.channels + first + i, left), load(window[j] + i), sum);
      sum = activate(a.activation, sum);
      store_up_to(out + i, a.gated ? sum * load_up_to(x + a.channels + i, left) : sum, left);
    }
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
