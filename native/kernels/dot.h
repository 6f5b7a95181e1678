// Integer dot products: each lane adds four weights times four inputs. All variants are exact, so
// they agree.
#pragma once

#include "simd.h"

#if defined(SIMD_AVX512) && defined(__AVX512VNNI__) || defined(SIMD_AVX2) && defined(__AVXVNNI__)
#define DOT_VNNI
#elif defined(SIMD_AVX512) || defined(SIMD_AVX2)
#define DOT_PAIRS
#endif

namespace foredraft {
namespace {

// What is added to a signed 8-bit weight before it is multiplied. VNNI wants unsigned bytes.
#ifdef DOT_VNNI
constexpr int kByteOffset = 128;
#else
constexpr int kByteOffset = 0;
#endif

#ifdef DOT_PAIRS
typedef int8_t I8 __attribute__((vector_size(kWidth * 4)));
typedef int16_t I16 __attribute__((vector_size(kWidth * 4)));

#ifdef SIMD_AVX512
INLINE I32 pair_products(I32 a, I32 b) { return (I32)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE I32 multiply_halves(I32 a, I32 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE U32 shuffle_bytes(U32 a, U32 from) {
  return (U32)_mm512_shuffle_epi8((__m512i)a, (__m512i)from);
}
INLINE I32 magnitudes(I32 a) { return (I32)_mm512_abs_epi8((__m512i)a); }
INLINE I32 with_signs(I32 a, I32 of) { return (I32)((I8)of < 0 ? -(I8)a : (I8)a); }
#else
INLINE I32 pair_products(I32 a, I32 b) { return (I32)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE I32 multiply_halves(I32 a, I32 b) { return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE U32 shuffle_bytes(U32 a, U32 from) {
  return (U32)_mm256_shuffle_epi8((__m256i)a, (__m256i)from);
}
INLINE I32 magnitudes(I32 a) { return (I32)_mm256_abs_epi8((__m256i)a); }
INLINE I32 with_signs(I32 a, I32 of) { return (I32)_mm256_sign_epi8((__m256i)a, (__m256i)of); }
#endif
INLINE I32 add_halves(I32 a) { return multiply_halves(a, splat(0x00010001)); }
#endif

// On x86 the sums are added in assembly, or GCC would copy, reorder and spill them. If the caller
// knows that `sum` is zero, that saves the addition.
template <Arithmetic A>
INLINE I32 dot(I32 sum, I32 weights, I32 inputs, [[maybe_unused]] bool from_zero = false) {
#if defined(DOT_VNNI)
#ifdef SIMD_AVX512
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
#elif defined(DOT_PAIRS)
  if constexpr (A == Arithmetic::nibbles) {
    // Two 16-bit sums a lane. They may wrap on the way, but must end in range: so a block's inputs
    // times its largest weight, less the offset, must not pass 512.
    if (from_zero) return pair_products(weights, inputs);
    asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pair_products(weights, inputs)));
  } else {
    const I32 products = pair_products(magnitudes(weights), with_signs(inputs, weights));
    if (from_zero) return add_halves(products);
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_halves(products)));
  }
  return sum;
#elif defined(SIMD_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(SIMD_NEON)
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
  return (I32)vpadalq_s16((int32x4_t)sum, pairs);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += ((I32)((U32)weights << shift) >> 24) * ((I32)((U32)inputs << shift) >> 24);
  }
  return sum;
#endif
}

// How many inputs a sum of `nibbles` may take, with weights up to this far from their offset.
constexpr int longest_run([[maybe_unused]] int largest_weight) {
#ifdef DOT_PAIRS
  return largest_weight <= 16 ? 32 : 16;
#else
  return 32;
#endif
}

// A sum of `nibbles` times an integer scale, plus earlier ones. It must stay under 2^24, so that it
// is exact as a float too. `sum_scale` makes the scale from byte `index` of each word.
#ifdef DOT_PAIRS
using Weighted = I32;

template <bool Signed>
INLINE U32 sum_scale(U32 word, int index) {
  // Into both halves of the word. A position with its top bit set gives zero.
  const uint32_t unit = Signed ? 0x01000100u : 0x00010001u;
  U32 from;
  UNROLL for (int i = 0; i < kWidth; ++i) from[i] = (i % 4 * 4 + index) * unit | ~(unit * 0xffu);
  const U32 both = shuffle_bytes(word, from);
  return Signed ? (U32)((I16)both >> 8) : both;
}
INLINE Weighted weigh(I32 sum, U32 scale) { return multiply_halves(sum, (I32)scale); }
INLINE Weighted weigh(I32 sum, U32 scale, Weighted earlier) { return weigh(sum, scale) + earlier; }
#else
using Weighted = F32;

template <bool Signed>
INLINE U32 sum_scale(U32 word, int index) {
  return (U32)signed_byte(word, index);
}
INLINE Weighted weigh(I32 sum, U32 scale) { return to_float(sum) * (F32)scale; }
INLINE Weighted weigh(I32 sum, U32 scale, Weighted earlier) {
  return fma(to_float(sum), (F32)scale, earlier);
}
#endif

// `front` totals a block's inputs 4n and 4n + 1, and `back` the others.
struct InputTotals {
  int front, back;
};

template <int N>
INLINE InputTotals totals_of(const F32* levels) {
  F32 totals = levels[0];
  UNROLL for (int i = 1; i < N; ++i) totals += levels[i];
  totals += swap_lanes<1>(totals);
  if constexpr (kWidth > 4) totals += swap_lanes<4 % kWidth>(totals);
  if constexpr (kWidth > 8) totals += swap_lanes<8 % kWidth>(totals);
  return {int(totals[0]), int(totals[2])};
}

// Where a block's sum starts, to cancel an offset that was added to each of its weights.
INLINE int32_t dot_start([[maybe_unused]] Arithmetic arithmetic, int offset, InputTotals totals) {
#ifdef DOT_PAIRS
  if (arithmetic == Arithmetic::nibbles) {
    return uint16_t(-offset * totals.front) | uint32_t(uint16_t(-offset * totals.back)) << 16;
  }
#endif
  return -offset * (totals.front + totals.back);
}

template <Arithmetic A>
INLINE I32 dot_finish(I32 sum) {
#ifdef DOT_PAIRS
  if constexpr (A == Arithmetic::nibbles) return add_halves(sum);
#endif
  return sum;
}

// How many running sums a tile may hold. Dot products made of several instructions need registers
// for their intermediate values.
constexpr int accumulators([[maybe_unused]] Arithmetic arithmetic) {
#ifdef DOT_PAIRS
  if (arithmetic != Arithmetic::floats) return kAccumulators * 2 / 3;
#endif
  return kAccumulators;
}

// Rounds a block of inputs to bytes and returns their scale. `x` keeps the rounded levels.
template <int N>
INLINE float round_to_bytes(F32 (&x)[N], float not_finite, int8_t* out) {
  F32 peaks = {};
  UNROLL for (int i = 0; i < N; ++i) peaks = larger(absolute(x[i]), peaks);
  // `larger` drops a NaN. `not_finite` is 0, or a NaN that passes it on.
  const float scale = largest(peaks) / 127.0f + not_finite;
  const F32 unit = reciprocal(splat(scale));
  UNROLL for (int i = 0; i < N; ++i) {
    x[i] = nearest(clamp(x[i] * unit, -127.0f, 127.0f));
    store(out + i * kWidth, to_bytes(to_int(x[i])));
  }
  return scale;
}

}  // namespace
}  // namespace foredraft
