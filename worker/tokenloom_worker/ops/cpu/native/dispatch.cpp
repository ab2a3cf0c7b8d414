// Chooses among the compiled instruction sets by asking the CPU.
#include "dispatch.h"

#include <stdexcept>

#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(TL_HAS_amx)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenloom {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_vnni { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neon_dot { extern const Kernels kernels; }
namespace neon_dot_emulated { extern const Kernels kernels; }
namespace avx512_emulated { extern const Kernels kernels; }
namespace avx512_vnni_emulated { extern const Kernels kernels; }
namespace amx { extern const UnitKernels kernels; }
namespace amx_emulated { extern const UnitKernels kernels; }

#ifdef TL_HAS_amx
// Linux lends the unit's registers only to a process that asks.
static bool may_use_amx() {
  constexpr unsigned kUnit = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, tiles, int8
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kUnit) == kUnit &&
         __builtin_cpu_supports("avx512bf16") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<Path> runnable_paths() {
  std::vector<Path> paths = {{"portable", &portable::kernels}};
  [[maybe_unused]] auto prefer = [&](Path path) { paths.insert(paths.begin(), path); };
#ifdef TL_HAS_neon
  prefer({"neon", &neon::kernels});
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) prefer({"neon_dot", &neon_dot::kernels});
#elif defined(__ARM_FEATURE_DOTPROD)  // every CPU that the system runs on has them
  prefer({"neon_dot", &neon_dot::kernels});
#endif
#endif
#ifdef TL_HAS_avx2
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return paths;
  prefer({"avx2", &avx2::kernels});
#ifdef TL_HAS_avx512_emulated
  paths.push_back({"avx512_emulated", &avx512_emulated::kernels});
  paths.push_back({"avx512_vnni_emulated", &avx512_vnni_emulated::kernels});
  paths.push_back({"amx_emulated", &avx512_vnni_emulated::kernels, &amx_emulated::kernels});
  paths.push_back({"neon_dot_emulated", &neon_dot_emulated::kernels});
#endif
#endif
#ifdef TL_HAS_avx512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return paths;
  prefer({"avx512", &avx512::kernels});
#endif
#ifdef TL_HAS_avx512_vnni
  if (!__builtin_cpu_supports("avx512vnni")) return paths;
  prefer({"avx512_vnni", &avx512_vnni::kernels});
#ifdef TL_HAS_amx
  if (may_use_amx()) prefer({"amx", &avx512_vnni::kernels, &amx::kernels});
#endif
#endif
  return paths;
}

Path path_named(const std::string& name) {
  for (const Path& path : runnable_paths())
    if (path.name == name) return path;
  throw std::invalid_argument("this CPU and build cannot run " + name);
}

}  // namespace tokenloom
