// Vectors for the instruction set that this translation unit is compiled for.
//
// Everything has internal linkage, and kernels use no templates of the standard library: the linker
// could otherwise keep an AVX-512 copy of a shared function for a machine that cannot run it.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels.h"

#if defined(FOREDRAFT_PORTABLE)
#elif defined(__AVX512F__)
#define SIMD_AVX512
#include <immintrin.h>
#elif defined(__AVX2__)
#define SIMD_AVX2
#include <immintrin.h>
#elif defined(__ARM_NEON)
#define SIMD_NEON
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define FLATTEN \
  __attribute__((flatten))  // Inlines lambdas early, so what they capture is not in memory.
#define NO_UNROLL _Pragma("GCC unroll 1")
#ifdef FOREDRAFT_SANITIZE  // Unrolled loops take minutes to compile with every access checked.
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace foredraft {
namespace {

// kAccumulators is how many registers a tile may fill with running sums.
#if defined(SIMD_AVX512)
constexpr int kWidth = 16, kAccumulators = 24;
#elif defined(SIMD_AVX2)
constexpr int kWidth = 8, kAccumulators = 12;
#elif defined(SIMD_NEON)
constexpr int kWidth = 4, kAccumulators = 20;
#else
constexpr int kWidth = 4, kAccumulators = 12;
#endif
constexpr int kParts = kLanes / kWidth;  // Vectors to a panel.

typedef float F32 __attribute__((vector_size(kWidth * 4)));
typedef int32_t I32 __attribute__((vector_size(kWidth * 4)));
typedef uint32_t U32 __attribute__((vector_size(kWidth * 4)));
typedef uint16_t U16 __attribute__((vector_size(kWidth * 2)));
typedef int8_t Bytes __attribute__((vector_size(kWidth)));

constexpr float kInfinity = __builtin_inff();

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T most(T a, T b) {
  return a > b ? a : b;
}

// With memcpy instead, GCC takes a vector for a wide integer, and keeps running sums on the stack.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V = F32>
INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
INLINE void store(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE I32 splat(int32_t x) { return x - I32{}; }

// The first `count` values, which may be none or more than fit, and `rest` in the other lanes.
INLINE F32 load_some(const float* from, int count, float rest = 0) {
  if (count >= kWidth) return load(from);
  F32 value = splat(rest);
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

INLINE void store_some(float* to, F32 value, int count) {
  if (count >= kWidth) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

INLINE F32 select(I32 mask, F32 yes, F32 no) {
  return (F32)((mask & (I32)yes) | (~mask & (I32)no));
}
INLINE F32 absolute(F32 x) { return (F32)((U32)x & 0x7fffffffu); }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
INLINE F32 to_float(F32 x) { return x; }

// Both give b when a is NaN.
#if defined(SIMD_AVX512)
INLINE F32 larger(F32 a, F32 b) { return _mm512_max_ps(a, b); }
INLINE F32 smaller(F32 a, F32 b) { return _mm512_min_ps(a, b); }
#elif defined(SIMD_AVX2)
INLINE F32 larger(F32 a, F32 b) { return _mm256_max_ps(a, b); }
INLINE F32 smaller(F32 a, F32 b) { return _mm256_min_ps(a, b); }
#else
INLINE F32 larger(F32 a, F32 b) { return select(a > b, a, b); }
INLINE F32 smaller(F32 a, F32 b) { return select(a < b, a, b); }
#endif

INLINE F32 clamp(F32 x, float low, float high) {
  return smaller(larger(x, splat(low)), splat(high));
}

INLINE F32 reciprocal(F32 x) { return select(absolute(x) > 1e-30f, 1.0f / x, F32{}); }

// a * b + c. The compiler fuses nothing by itself, so rounding is the same in every tile shape.
INLINE F32 fma(F32 a, F32 b, F32 c) {
#if defined(SIMD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SIMD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SIMD_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum = fma(a, b, sum), in the same register. Left to choose, GCC moves sums around and spills
// them.
INLINE void accumulate(F32& sum, F32 a, F32 b) {
#if defined(SIMD_AVX512) || defined(SIMD_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Adding 1.5 * 2^23 rounds a small number to a whole one, and leaves that in the low bits.
constexpr float kRounder = 12582912.0f;
INLINE F32 nearest(F32 x) { return (x + kRounder) - kRounder; }
INLINE I32 to_int(F32 x) { return (I32)((U32)(x + kRounder) - (U32)splat(kRounder)); }

INLINE F32 low_bf16(U32 words) { return (F32)(words << 16); }
INLINE F32 high_bf16(U32 words) { return (F32)(words & 0xffff0000u); }

INLINE F32 load_f16(const void* from) {
#if defined(SIMD_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(SIMD_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(SIMD_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const U32 half = __builtin_convertvector(load<U16>(from), U32);
  const U32 magnitude = (U32)((F32)((half & 0x7fffu) << 13) * 0x1p112f);
  const U32 special = (U32)((half & 0x7c00u) == 0x7c00u) & 0x7f800000u;
  return (F32)(magnitude | special | (half & 0x8000u) << 16);
#endif
}

INLINE I32 load_i8(const void* from) {
#if defined(SIMD_AVX512)
  return (I32)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(SIMD_AVX2)
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(SIMD_NEON)
  return (I32)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
#else
  return __builtin_convertvector(load<Bytes>(from), I32);
#endif
}

// Of values that fit a byte. Left to itself, GCC narrows them one at a time.
INLINE Bytes to_bytes(I32 x) {
#if defined(SIMD_AVX512)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)x);
#elif defined(SIMD_AVX2)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
#elif defined(SIMD_NEON)
  const int16x4_t halves = vmovn_s32((int32x4_t)x);
  return (Bytes)vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// Replaces every byte, which must be under 16, with that entry of the table.
INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
#if defined(SIMD_AVX512)
  return (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
#elif defined(SIMD_AVX2)
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                  (__m256i)indices);
#elif defined(SIMD_NEON)
  return (U32)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  int8_t bytes[sizeof indices];
  store(bytes, indices);
  NO_UNROLL for (int8_t& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
#endif
}

// Byte `index` % 4 of each word.
INLINE F32 unsigned_byte(U32 word, int index) {
  return to_float((I32)(word >> index % 4 * 8 & 0xffu));
}
INLINE F32 signed_byte(U32 word, int index) {
  return to_float((I32)(word << (24 - index % 4 * 8)) >> 24);
}

// Saturates at the largest finite value. A NaN stays one, which `clamp` would not let it.
INLINE U16 to_f16(F32 x) {
  x = smaller(splat(65504.0f), larger(splat(-65504.0f), x));
#if defined(SIMD_AVX512)
  return (U16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(SIMD_AVX2)
  return (U16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(SIMD_NEON)
  return (U16)vcvt_f16_f32(x);
#else
  const U32 bits = (U32)(absolute(x) * 0x1p-112f);
  const U32 rounded = (bits + 0xfffu + (bits >> 13 & 1u)) >> 13 | ((U32)(x != x) & 0x7e00u);
  return __builtin_convertvector(rounded | ((U32)x >> 16 & 0x8000u), U16);
#endif
}

INLINE bool any(I32 mask) {
#if defined(SIMD_AVX512)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(SIMD_AVX2)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Lane i gets lane i ^ Distance.
template <int Distance>
INLINE F32 swap_lanes(F32 x) {
  F32 swapped;
  UNROLL for (int i = 0; i < kWidth; ++i) swapped[i] = x[i ^ Distance];
  return swapped;
}

template <int Distance = kWidth / 2, class Join>
INLINE float fold(F32 x, Join join) {
  x = join(x, swap_lanes<Distance>(x));
  if constexpr (Distance == 1) {
    return x[0];
  } else {
    return fold<Distance / 2>(x, join);
  }
}

INLINE float largest(F32 x) {
  return fold(x, [](F32 a, F32 b) { return larger(a, b); });
}

INLINE float lane_sum(F32 x) {
  return fold(x, [](F32 a, F32 b) { return a + b; });
}

// The sum of term(i), a vector that starts at index i, over `count` values. Value i goes to lane
// i % 16 whatever the vector width, so every instruction set adds in the same order.
template <class Term>
INLINE float sum_over(int count, Term term) {
  F32 sums[kParts] = {};
  for (int i = 0; i < count; i += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) sums[part] += term(i + part * kWidth);
  }
  UNROLL for (int half = kParts / 2; half; half /= 2) {
    UNROLL for (int part = 0; part < half; ++part) sums[part] += sums[part + half];
  }
  return lane_sum(sums[0]);
}

// e^x by its Taylor series around a multiple of ln 2. Zero under -87, and for NaN.
INLINE F32 exponential(F32 input) {
  const F32 x = clamp(input, -87.0f, 88.0f);
  const F32 n = nearest(x * 1.44269504f);
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  F32 series = splat(1.0f / 5040);
  UNROLL for (int i = 0; i < 7; ++i) series = fma(series, r, splat(kTerms[i]));
  return select(input >= -87.0f, series * (F32)((U32)(to_int(n) + 127) << 23), F32{});
}

// Stops the compiler from carrying values from memory in registers across this point.
INLINE void reload() { asm volatile("" ::: "memory"); }

// Makes `reload` apply to a local variable, so that it leaves the registers to others.
template <class T>
INLINE void keep_in_memory(T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

// The address may lie outside any object, hence the arithmetic on integers.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>), for an n between 1 and Most.
template <int Most, class Body>
INLINE void with_constant(int n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(Constant<Most>{});
}

}  // namespace
}  // namespace foredraft
