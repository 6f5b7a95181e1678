// Loops that do nothing but read memory, or nothing but multiply and add.
#pragma once

#include "dot.h"
#include "simd.h"

namespace foredraft {
namespace {

float stream(const char* data, size_t bytes, int streams, int prefetch_distance) {
  const size_t length = bytes / streams / kLine * kLine;
  U32 seen = {};
  with_constant<4>(streams, [&](auto n) {
    for (size_t at = 0; at < length; at += kLine) {
      UNROLL for (int s = 0; s < decltype(n)::value; ++s) {
        const char* line = data + s * length + at;
        if (prefetch_distance) prefetch(reinterpret_cast<uintptr_t>(line) + prefetch_distance);
        UNROLL for (int part = 0; part < kParts; ++part) seen ^=
            load<U32>(line + part * kWidth * 4);
      }
    }
  });
  return largest(to_float((I32)seen));
}

// Hides a vector's value from the optimizer, so that the work is done as written.
template <class V>
INLINE void obscure([[maybe_unused]] V& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

template <class V, class Update>
float repeat(int64_t steps, V weights, Update update) {
  constexpr int kChains = 12;
  V sums[kChains], inputs = weights;
  obscure(weights);
  UNROLL for (int i = 0; i < kChains; ++i) sums[i] = inputs;
  for (; steps > 0; steps -= kChains) {
    UNROLL for (int i = 0; i < kChains; ++i) {
      obscure(inputs);
      update(sums[i], weights, inputs);
    }
  }
  V total = {};
  UNROLL for (int i = 0; i < kChains; ++i) total += sums[i];
  return total[0];
}

float multiply_add(Arithmetic arithmetic, int64_t count) {
  const int64_t steps = count / kWidth;
  if (arithmetic == Arithmetic::bytes) {
    return repeat(steps / 4, I32{},
                  [](I32& sum, I32 w, I32 x) { sum = dot<Arithmetic::bytes>(sum, w, x); });
  }
  if (arithmetic == Arithmetic::nibbles) {
    return repeat(steps / 4, I32{},
                  [](I32& sum, I32 w, I32 x) { sum = dot<Arithmetic::nibbles>(sum, w, x); });
  }
  return repeat(steps, splat(1e-3f), [](F32& sum, F32 w, F32 x) { accumulate(sum, w, x); });
}

}  // namespace
}  // namespace foredraft
