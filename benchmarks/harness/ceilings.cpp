// Prints what this CPU can do at best: bytes read a second, then operations a second for 16-, 8- and 4-bit weights.
// Usage: ceilings THREADS BYTES. Built with -march=native. A multiply-add counts as two operations.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#define WIDTH 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define WIDTH 32
#define X86(name) _mm256_##name
#else
#define WIDTH 16
#endif
#if defined(X86)
#include <immintrin.h>
#define REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define REGISTER "+w"
#else
#error "the ceilings need AVX2 or NEON"
#endif

namespace {

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef long long Bits __attribute__((vector_size(WIDTH)));
constexpr long kChains = 12, kRounds = 4000000;

// The best of several runs of `work` on every thread, in units a second.
template <class Work>
double rate(long threads, double units, int runs, Work work) {
  double best = 0;
  for (int run = 0; run < runs; run++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (long thread = 0; thread < threads; thread++) pool.emplace_back(work, thread);
    for (auto& each : pool) each.join();
    best = std::max(best, units / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Independent chains of one multiply-add, all in registers. The empty asm keeps the compiler from folding them.
template <class Vector, class Step>
double arithmetic(long threads, long products, Step step) {
  return rate(threads, 2.0 * products * kChains * kRounds * threads, 5, [step](long) {
    Vector sums[kChains] = {}, a = {}, b = {};
    asm volatile("" : REGISTER(b));
    for (long round = 0; round < kRounds; round++) {
#pragma GCC unroll 12
      for (long chain = 0; chain < kChains; chain++) {
        asm volatile("" : REGISTER(a));
        sums[chain] = step(sums[chain], a, b);
        asm volatile("" : REGISTER(sums[chain]));
      }
    }
  });
}

#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
// The same on the matrix unit, or 0 if Linux does not lend it. A product of two registers takes `inputs` of 16 rows.
template <class Step>
double unit_arithmetic(long threads, long inputs, Step step) {
  if (syscall(SYS_arch_prctl, 0x1023, 18)) return 0;
  return rate(threads, 2.0 * 4 * 16 * 16 * inputs * kRounds / 4 * threads, 5, [step](long) {
    alignas(64) unsigned char shapes[64] = {1};
    for (int i = 0; i < 8; i++) shapes[16 + 2 * i] = 64, shapes[48 + i] = 16;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
    for (long round = 0; round < kRounds / 4; round++) step();
  });
}
#define FOUR(product) [] { product(0, 4, 6); product(1, 4, 7); product(2, 5, 6); product(3, 5, 7); }
#endif

// Each thread reads its share as several streams at once, since some CPUs prefetch more that way.
template <long kStreams>
double bandwidth(long threads, const Bits* buffer, long bytes) {
  constexpr long kLine = 64 / WIDTH, kPasses = 2;
  const long length = bytes / 64 / threads / kStreams * kLine;
  return rate(threads, 1.0 * kPasses * length * WIDTH * kStreams * threads, 5, [=](long thread) {
    const Bits* share = buffer + thread * kStreams * length;
    Bits sum = {};
    for (long pass = 0; pass < kPasses; pass++)
      for (long at = 0; at < length; at += kLine)
        for (long stream = 0; stream < kStreams; stream++) {
          __builtin_prefetch(share + stream * length + at + 16 * kLine);
          for (long part = 0; part < kLine; part++) sum ^= share[stream * length + at + part];
        }
    asm volatile("" : REGISTER(sum));
  });
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const long threads = atol(arguments[1]), bytes = atol(arguments[2]);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  const Bits* buffer = static_cast<Bits*>(memset(memory, 1, bytes));
  const double read = std::max(
      {bandwidth<1>(threads, buffer, bytes), bandwidth<2>(threads, buffer, bytes), bandwidth<4>(threads, buffer, bytes)});

  const double floats = arithmetic<Floats>(threads, WIDTH / 4, [](auto sum, auto a, auto b) { return sum + a * b; });
  double halves = floats, eights = floats, fours = floats;
  const auto integers = [&](auto step) { return arithmetic<Bits>(threads, WIDTH, step); };
#if defined(__AVX512VNNI__) && WIDTH == 64
  const double words = arithmetic<Bits>(threads, WIDTH / 2, [](Bits sum, Bits a, Bits b) { return (Bits)_mm512_dpwssd_epi32(sum, a, b); });
#elif defined(X86)
  const double words = arithmetic<Bits>(threads, WIDTH / 2, [](Bits sum, Bits a, Bits b) { return (Bits)X86(add_epi32)(sum, X86(madd_epi16)(a, b)); });
#else
  const double words = 0;
#endif
#if defined(__AVX512BF16__)
  halves = arithmetic<Floats>(threads, WIDTH / 2, [](auto sum, auto a, auto b) {
    return (Floats)_mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  });
#endif
#if defined(__AVX512VNNI__) && WIDTH == 64
  eights = integers([](Bits sum, Bits a, Bits b) { return (Bits)_mm512_dpbusd_epi32(sum, a, b); });
#elif defined(__AVXVNNI__) && WIDTH == 32
  eights = integers([](Bits sum, Bits a, Bits b) { return (Bits)_mm256_dpbusd_avx_epi32(sum, a, b); });
#elif defined(X86)
  // Sums of 8-bit products must be widened at once; those of 4-bit weights can stay in 16 bits for a while.
  eights = integers([](Bits sum, Bits a, Bits b) {
    return (Bits)X86(add_epi32)(sum, X86(madd_epi16)(X86(maddubs_epi16)(a, b), b));
  });
  fours = integers([](Bits sum, Bits a, Bits b) { return (Bits)X86(add_epi16)(sum, X86(maddubs_epi16)(a, b)); });
#elif defined(__ARM_FEATURE_DOTPROD)
  eights = integers([](Bits sum, Bits a, Bits b) { return (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b); });
#endif
#if defined(FOUR)
  halves = std::max(halves, unit_arithmetic(threads, 32, FOUR(_tile_dpbf16ps)));
  eights = std::max(eights, unit_arithmetic(threads, 64, FOUR(_tile_dpbsud)));
#endif
  halves = std::max({halves, words, floats}), eights = std::max(eights, halves), fours = std::max(fours, eights);
  printf("%g %g %g %g\n", read, halves, eights, fours);
}
