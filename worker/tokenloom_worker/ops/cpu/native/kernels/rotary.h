// Rotates one token's queries and keys, and writes its keys and values to their cache slot.
//
// Layout. A row holds all query heads, then all key heads, then all value heads. Within the first
// `rotary_size` elements of a head, element i pairs with element i + rotary_size / 2.
#pragma once

#include "cache_words.h"

namespace tokenloom {
namespace {

TL_INLINE void rotate_head(const float* x, float* out, const float* angles, long rotary_size, long head_size) {
  const long half = rotary_size / 2;
  for (long i = 0; i < half; i += kLanes) {
    const long left = half - i;
    const Vec cosine = load_up_to(angles + i, left), sine = load_up_to(angles + half + i, left);
    const Vec first = load_up_to(x + i, left), second = load_up_to(x + half + i, left);
    store_up_to(out + i, first * cosine - second * sine, left);
    store_up_to(out + half + i, second * cosine + first * sine, left);
  }
  if (head_size > rotary_size) memcpy(out + rotary_size, x + rotary_size, (head_size - rotary_size) * sizeof(float));
}

// Writes one head of a token's keys (part 0) or values (part 1).
template <class T>
TL_INLINE void put(const Cache& cache, const float* x, T* to, long stride, long block, long offset, long head, long part) {
  const long size = cache.head_size;
  auto token_step = [&]() -> float& { return cache.token_steps[((block * cache.heads + head) * 2 + part) * cache.block_size + offset]; };
  if constexpr (sizeof(T) == 1) {
    const float* steps = cache.static_steps ? cache.static_steps + (part * cache.heads + head) * size : nullptr;
    float scaled[kMaxHeadSize], step = 0;
    if (!steps) {
      Peak peak;
      for (long i = 0; i < size; i += kLanes) peak.add(load_up_to(x + i, size - i));
      token_step() = step = peak.value() / largest(T{});
    }
    for (long i = 0; i < size; i += kLanes)
      store(scaled + i, clamp(load_up_to(x + i, size - i) * inverse_of(steps ? load_up_to(steps + i, size - i) : splat(step)), largest(T{})));
    for (long i = 0; i < size; i++) narrow(scaled[i], to + i * stride);
  } else {
    constexpr bool kWords = __is_same(T, int16_t);
    const float inverse = kWords ? inverse_of(token_step() = part ? value_step(x, size) : key_step(x, size)) : 1;
    T apart[kMaxHeadSize], *narrowed = stride == 1 ? to : apart;  // side by side, the compiler takes a vector at a time
    for (long i = 0; i < size; i++) narrow(kWords ? x[i] * inverse : x[i], narrowed + i);
    for (long i = 0; stride > 1 && i < size; i++) to[i * stride] = apart[i];
  }
}

void rotary(const RotaryArgs& a, long row) {
  const Cache& cache = a.cache;
  const long size = cache.head_size, block_size = cache.block_size;
  const float* queries = a.qkv.data + row * a.qkv.stride;
  const float *keys = queries + a.query_heads * size, *values = keys + cache.heads * size;
  const float* angles = a.table.data + (a.positions ? a.positions[row] : row) * a.table.stride;
  for (long head = 0; head < a.query_heads; head++)
    rotate_head(queries + head * size, a.queries.data + row * a.queries.stride + head * size, angles, a.rotary_size, size);
  if (!a.slots) return;

  const long block = a.slots[row] / block_size, offset = a.slots[row] % block_size;
  auto write = [&](auto type) {
    for (long head = 0; head < cache.heads; head++) {
      const long page = (block * cache.heads + head) * size * block_size;
      auto* key_column = (decltype(type)*)cache.keys + page + offset;
      auto* value_row = (decltype(type)*)cache.values + page + offset * size;
      float rotated[kMaxHeadSize];
      rotate_head(keys + head * size, rotated, angles, a.rotary_size, size);
      put(cache, rotated, key_column, block_size, block, offset, head, 0);
      put(cache, values + head * size, value_row, 1, block, offset, head, 1);
    }
  };
  if (cache.dtype == DType::i16) write(int16_t{});
  else with_cache_type(cache.dtype, write);
}

}  // namespace
}  // namespace tokenloom
