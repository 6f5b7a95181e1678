#include "runtime.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace foredraft {
namespace isa {
extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, neon, neon_dot;
}
namespace extension {
extern const FormatKernels *const avx512_bf16, *const amx_int8_bf16, *const neon_i8mm_bf16;
}

namespace {

[[maybe_unused]] Kernels extended(Kernels kernels, const char* name, const FormatKernels* formats) {
  kernels.name = name;
  kernels.formats = formats;
  return kernels;
}

#if defined(__x86_64__)
// Bits of EAX in CPUID's leaf 7, subleaf 1. Older compilers have no names for them.
enum Feature { kAvxVnni = 4, kAvx512Bf16 = 5 };

[[maybe_unused]] bool has(Feature feature) {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> feature & 1;
}

#ifdef FOREDRAFT_HAS_AMX
// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif
#elif defined(__aarch64__)
[[maybe_unused]] bool has_i8mm_and_bf16() {
#if defined(__linux__) && defined(HWCAP2_I8MM) && defined(HWCAP2_BF16)
  return getauxval(AT_HWCAP2) & HWCAP2_I8MM && getauxval(AT_HWCAP2) & HWCAP2_BF16;
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16");
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
#ifdef FOREDRAFT_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
#ifdef FOREDRAFT_HAS_AMX
      static const Kernels amx =
          extended(isa::avx512_vnni, "amx_int8_bf16", extension::amx_int8_bf16);
      if (may_use_amx()) found.push_back(&amx);
#endif
#ifdef FOREDRAFT_HAS_EXTENSION
      static const Kernels bf16 = extended(isa::avx512_vnni, "avx512_bf16", extension::avx512_bf16);
      if (has(kAvx512Bf16)) found.push_back(&bf16);
#endif
      found.push_back(&isa::avx512_vnni);
    }
    found.push_back(&isa::avx512);
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef FOREDRAFT_HAS_AVX2_VNNI
    if (has(kAvxVnni)) found.push_back(&isa::avx2_vnni);
#endif
    found.push_back(&isa::avx2);
  }
#elif defined(__aarch64__)
#ifdef FOREDRAFT_HAS_EXTENSION
  static const Kernels both = extended(isa::neon_dot, "neon_i8mm_bf16", extension::neon_i8mm_bf16);
  if (has_i8mm_and_bf16()) found.push_back(&both);
#endif
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&isa::neon_dot);
#elif defined(__APPLE__)
  found.push_back(&isa::neon_dot);
#endif
  found.push_back(&isa::neon);
#endif
  found.push_back(&isa::portable);
  return found;
}

const Kernels& named(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run kernels of that name");
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const auto found = detect();
  return found;
}

const FormatTraits& traits_of(Format format) { return isa::portable.of(format).traits; }

int format_count() { return isa::portable.format_count; }

Runtime::Runtime(const std::string& kernels_name, int threads)
    : kernels(named(kernels_name)), pool(threads) {}

}  // namespace foredraft
