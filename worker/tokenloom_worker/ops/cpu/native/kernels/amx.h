// Intel's matrix unit: a block of up to 32 rows by 32 columns of 32-bit sums, to which it adds products of
// bfloat16 numbers, or of bytes.
//
// Registers 0 to 3 hold the sums, 4 and 5 the two halves of the rows, and 6 and 7 the two halves of the columns.
// A step takes 16 words of inputs. Its rows are [rows, 16] words, and its columns [16, 32], as in a panel.
//
// Order. A sum depends on its own row and column alone, so a row gets the same bits however many go with it.
// The unit takes subnormal numbers for zero.
#pragma once

#include "dots.h"

namespace tokenloom {
namespace {

constexpr long kHalfRows = UnitKernels::kHalfRows, kFullRows = 2 * kHalfRows, kStepInputs = UnitKernels::kStepInputs;
constexpr long kLine = 64, kStepBytes = 16 * 2 * kLine;  // of a step's columns

enum class Operands { bfloat16, bytes };  // bytes are signed in the rows, and unsigned in the columns

#if !defined(TL_EMULATED)
// Another library may have used the unit on this thread, so each tile of work sets it up.
TL_INLINE void set_height(long rows) {
  struct alignas(64) { uint8_t palette, start, unused[14]; uint16_t bytes[16]; uint8_t rows[16]; } config = {1, 0, {}, {}, {}};
  for (long i = 0; i < 8; i++) config.bytes[i] = kLine, config.rows[i] = i < 6 ? rows : 16;
  asm volatile("ldtilecfg %0" : : "m"(config));
}

// GCC's intrinsics do not tell the compiler that they read and write memory.
template <int To, bool Once = false>
TL_INLINE void load_register(const void* from, long stride) {
  if (Once) asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  else asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}
template <int From>
TL_INLINE void store_register(void* to, long stride) { asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(From) : "memory"); }
template <int To>
TL_INLINE void clear_register() { asm volatile("tilezero %%tmm%c0" : : "i"(To)); }
template <Operands Of, int To, int Rows, int Columns>
TL_INLINE void add_product() {
  if (Of == Operands::bytes) asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(To), "i"(Rows), "i"(Columns));
  else asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(To), "i"(Rows), "i"(Columns));
}

// 32 floats as bfloat16, rounded to the nearest.
TL_INLINE void store_narrowed(void* to, Vec first, Vec second) { _mm512_storeu_si512(to, (Wide)_mm512_cvtne2ps_pbh(second, first)); }

TL_INLINE Halves joined(__m256i low, __m256i high) { return (Halves)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1); }
TL_INLINE Halves shuffled(Halves halves, Halves order) { return (Halves)_mm512_permutexvar_epi16((Wide)order, (Wide)halves); }
TL_INLINE Bits shuffled(Bits words, Bits order) { return (Bits)_mm512_maskz_permutexvar_epi32(0xffff, (Wide)order, (Wide)words); }

// `base`, with the bytes that `mask` names taken from `words`, within each 16, as `order` says.
TL_INLINE Bits with_bytes(Bits base, uint64_t mask, Bits words, Bits order) { return (Bits)_mm512_mask_shuffle_epi8((Wide)base, mask, (Wide)words, (Wide)order); }
#else
thread_local struct { long height; Bits of[8][16]; } unit;

void set_height(long rows) { unit.height = rows; }
template <int To, bool Once = false>
void load_register(const void* from, long stride) {
  for (long r = 0; r < (To < 6 ? unit.height : 16); r++) unit.of[To][r] = read<Bits>((const char*)from + r * stride);
}
template <int From>
void store_register(void* to, long stride) {
  for (long r = 0; r < unit.height; r++) memcpy((char*)to + r * stride, &unit.of[From][r], kLine);
}
template <int To>
void clear_register() { memset(unit.of[To], 0, sizeof unit.of[To]); }
template <Operands Of, int To, int Rows, int Columns>
__attribute__((noinline)) void add_product() {
  for (long r = 0; r < unit.height; r++) {
    Vec sum = {};
    for (long k = 0; k < 16; k++) {
      const Bits x = Bits{} + unit.of[Rows][r][k], w = unit.of[Columns][k];
      if (Of == Operands::bytes) unit.of[To][r] += (Bits)emulated_vpdpbusd((Wide)w, (Wide)x);
      else sum += (Vec)(x << 16) * (Vec)(w << 16) + (Vec)(x & 0xffff0000) * (Vec)(w & 0xffff0000);
    }
    if (Of == Operands::bfloat16) unit.of[To][r] = (Bits)((Vec)unit.of[To][r] + sum);
  }
}
void store_narrowed(void* to, Vec first, Vec second) {
  for (long i = 0; i < kLanes; i++) narrow(first[i], (BF16*)to + i), narrow(second[i], (BF16*)to + kLanes + i);
}
TL_INLINE Halves joined(__m256i low, __m256i high) { return (Halves)join(low, high); }
template <class Lanes>
Lanes shuffled(Lanes lanes, Lanes order) { return __builtin_shuffle(lanes, order); }
TL_INLINE Bits with_bytes(Bits base, uint64_t mask, Bits words, Bits order) {  // each word has the same mask
  const uint32_t taken = ((mask & 15) * 0x204081 & 0x01010101) * 255;
  return (base & ~taken) | ((Bits)_mm512_shuffle_epi8((Wide)words, (Wide)order) & taken);
}
#endif

// After a short rest the unit takes long to start. This spoils the sums.
TL_INLINE void keep_awake() { add_product<Operands::bfloat16, 0, 4, 6>(); }

// Where a block's rows are. Strides are in bytes.
struct Strided {
  char* data;
  long row, half;
};

enum class Passing { rows, columns };

// With `Full` it has both halves of the rows.
template <bool Full, Operands Of>
struct Block {
  static TL_INLINE void clear() {
    clear_register<0>(), clear_register<1>();
    if (Full) clear_register<2>(), clear_register<3>();
  }
  static TL_INLINE void resume(const float* sums, long stride) {
    load_register<0>(sums, 4 * stride), load_register<1>(sums + 16, 4 * stride);
    if (Full) load_register<2>(sums + 16 * stride, 4 * stride), load_register<3>(sums + 16 * stride + 16, 4 * stride);
  }
  static TL_INLINE void save(float* sums, long stride) {
    store_register<0>(sums, 4 * stride), store_register<1>(sums + 16, 4 * stride);
    if (Full) store_register<2>(sums + 16 * stride, 4 * stride), store_register<3>(sums + 16 * stride + 16, 4 * stride);
  }
  // The side that passes by does not push the other out of L1.
  template <Passing Side>
  static TL_INLINE void step(Strided rows, const char* columns) {
    load_register<4, Side == Passing::rows>(rows.data, rows.row), load_register<6, Side == Passing::columns>(columns, 2 * kLine);
    add_product<Of, 0, 4, 6>();
    load_register<7, Side == Passing::columns>(columns + kLine, 2 * kLine);
    add_product<Of, 1, 4, 7>();
    if (!Full) return;
    load_register<5, Side == Passing::rows>(rows.data + rows.half, rows.row);
    add_product<Of, 2, 5, 6>(), add_product<Of, 3, 5, 7>();
  }
};

template <Operands Of = Operands::bfloat16, class Body>
TL_INLINE void with_block(long rows, Body body) {
  if (rows > kHalfRows) body(Block<true, Of>{});
  else body(Block<false, Of>{});
}

}  // namespace
}  // namespace tokenloom
