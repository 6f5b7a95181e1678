#include "runtime.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace foredraft {
namespace isa {
extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, neon, neon_dot;
}

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
#ifdef FOREDRAFT_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&isa::avx512_vnni);
    found.push_back(&isa::avx512);
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef FOREDRAFT_HAS_AVX2_VNNI
    unsigned a = 0, b, c, d;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) found.push_back(&isa::avx2_vnni);
#endif
    found.push_back(&isa::avx2);
  }
#elif defined(__aarch64__)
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
