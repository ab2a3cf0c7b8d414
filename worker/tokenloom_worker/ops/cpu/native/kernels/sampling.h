// Choosing a token from one row of logits, and scoring tokens, without sorting the vocabulary.
//
// Order. Penalties, temperature, top-k, top-p, min-p. Top-k and top-p each come down to a lowest
// logit that stays, found by radix selection; tokens tied with it stay too. The token is where the
// running sum of the remaining weights, in token order, passes `uniform` times their total.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

TL_INLINE Vec logits_at(const float* logits, long i, long count) {
  return count - i >= kLanes ? load(logits + i) : keep_first(load_up_to(logits + i, count - i), count - i, -INFINITY);
}

// The largest logit, or NaN if there is one.
float largest(const float* logits, long count) {
  Vec best = splat(-INFINITY);
  Ints broken = {};
  for (long i = 0; i < count; i += kLanes) {
    const Vec value = logits_at(logits, i, count);
    best = larger(value, best);
    broken |= value != value;
  }
  return max_of(broken ? splat(1.f) : Vec{}) > 0 ? NAN : max_of(best);
}

// The first token from `start` on whose logit is at least `bound`, or `count`.
long find_at_least(const float* logits, long start, long count, float bound) {
  constexpr long kStride = 8 * kLanes;
  for (; start + kStride <= count; start += kStride) {
    Vec best = load(logits + start);
    TL_UNROLL for (long i = kLanes; i < kStride; i += kLanes) best = larger(load(logits + start + i), best);
    if (max_of(best) >= bound) break;
  }
  while (start < count && !(logits[start] >= bound)) start++;
  return start;
}

// An integer that orders as the float does. Adding zero makes -0 and +0 one value.
TL_INLINE uint32_t rank_of(float x) {
  x += 0.f;
  const uint32_t bits = read<uint32_t>(&x);
  return bits ^ (uint32_t)((int32_t)bits >> 31 | 0x80000000);
}

// The highest logit such that the tokens at or above it have a mass of `target` or more. Each round
// fixes 11 more of its bits from a histogram, and keeps only the tokens that share them.
template <class Mass>
float cutoff(const float* logits, long count, double target, Mass mass, int32_t* candidates) {
  constexpr uint32_t kBins = 2048;
  double histogram[kBins];
  for (int round = 0; round < 3; round++) {
    const int shift = round == 0 ? 21 : round == 1 ? 10 : 0;
    auto token_at = [&](long i) { return round == 0 ? i : candidates[i]; };
    auto bin_of = [&](long token) { return rank_of(logits[token]) >> shift & (kBins - 1); };
    memset(histogram, 0, sizeof histogram);
    for (long i = 0; i < count; i++) histogram[bin_of(token_at(i))] += mass(token_at(i));

    // If rounding leaves the target just out of reach, the lowest bin with any mass is the answer.
    uint32_t chosen = 0;
    double above = 0, passed = 0;
    for (long bin = kBins - 1; bin >= 0 && (passed == 0 || passed < target); bin--) {
      if (histogram[bin] == 0) continue;
      chosen = bin;
      above = passed;
      passed += histogram[bin];
    }
    target -= above;
    long kept = 0;
    for (long i = 0; i < count; i++)
      if (bin_of(token_at(i)) == chosen) candidates[kept++] = token_at(i);
    count = kept;
  }
  return logits[candidates[0]];
}

constexpr long kRun = 16 * kLanes;  // weights are summed in float32 over a run, and in float64 across runs

TL_INLINE float run_total(const float* weights, long first, long padded) {
  Vec sum = {};
  for (long i = first; i < lesser(first + kRun, padded); i += kLanes) sum += load(weights + i);
  return sum_of(sum);
}

double total_of(const float* weights, long padded) {
  double total = 0;
  for (long first = 0; first < padded; first += kRun) total += run_total(weights, first, padded);
  return total;
}

int32_t choose(const SampleArgs& a, float* weights, int32_t* candidates) {
  const float* logits = a.logits;
  const long count = a.vocabulary, padded = round_up(count, kLanes);
  const float peak = largest(logits, count);
  if (!(fabsf(peak) < INFINITY)) return -1;
  if (a.temperature == 0) return find_at_least(logits, 0, count, peak);

  float lowest = -INFINITY;
  if (a.top_k > 0 && a.top_k < count) lowest = cutoff(logits, count, a.top_k, [](long) { return 1.0; }, candidates);
  for (long i = 0; i < count; i += kLanes) {
    const Vec value = logits_at(logits, i, count);
    store(weights + i, value >= lowest ? exp_negative((value - peak) / a.temperature) : Vec{});
  }
  if (a.top_p < 1)
    lowest = cutoff(logits, count, a.top_p * total_of(weights, padded), [&](long i) { return weights[i]; }, candidates);
  if (a.top_p < 1 || a.min_p > 0) {
    for (long i = 0; i < count; i += kLanes) {
      const Vec weight = load(weights + i);
      store(weights + i, (logits_at(logits, i, count) >= lowest) & (weight >= a.min_p) ? weight : Vec{});
    }
  }

  const double target = a.uniform * total_of(weights, padded);
  double passed = 0, before = 0;
  long run = 0;
  for (long first = 0; first < padded && passed <= target; first += kRun) {
    const float total = run_total(weights, first, padded);
    if (total == 0) continue;
    run = first;
    before = passed;
    passed += total;
  }
  long token = -1;
  for (long i = run; i < lesser(run + kRun, count) && before <= target; i++) {
    if (weights[i] > 0) token = i;
    before += weights[i];
  }
  return token;
}

// Returns -1 if the logits hold NaN, or nothing can be chosen.
int32_t sample(const SampleArgs& a, float* scratch) {
  const long padded = round_up(a.vocabulary, kLanes);
  float* originals = scratch + 2 * padded;
  for (long e = 0; e < a.edits; e++) {
    float& logit = a.logits[a.edit_ids[e]];
    originals[e] = logit;
    if (a.edit_repeated[e]) logit = logit > 0 ? logit / a.repetition_penalty : logit * a.repetition_penalty;
    logit += a.edit_offsets[e];
  }
  const int32_t token = choose(a, scratch, (int32_t*)(scratch + padded));
  for (long e = a.edits - 1; e >= 0; e--) a.logits[a.edit_ids[e]] = originals[e];
  return token;
}

// The log-softmax of one token and of the likeliest ones; among equals the lower id comes first.
void score(const ScoreArgs& a) {
  const long count = a.vocabulary;
  const float peak = largest(a.logits, count);
  double total = 0;
  for (long first = 0; first < count; first += kRun) {
    Vec sum = {};
    for (long i = first; i < lesser(first + kRun, count); i += kLanes) sum += exp_negative(logits_at(a.logits, i, count) - peak);
    total += sum_of(sum);
  }
  const float log_total = log(total);
  auto logprob = [&](long token) { return a.logits[token] - peak - log_total; };
  *a.logprob = logprob(a.token);

  const long wanted = a.alternatives;
  if (wanted == 0) return;
  for (long token = 0; token < count;) {
    long slot = lesser(token, wanted - 1);
    for (; slot > 0 && a.logits[a.top_ids[slot - 1]] < a.logits[token]; slot--) a.top_ids[slot] = a.top_ids[slot - 1];
    a.top_ids[slot] = token++;
    if (token >= wanted) token = find_at_least(a.logits, token, count, nextafterf(a.logits[a.top_ids[wanted - 1]], INFINITY));
  }
  for (long slot = 0; slot < wanted; slot++) a.top_logprobs[slot] = logprob(a.top_ids[slot]);
}

}  // namespace
}  // namespace tokenloom
