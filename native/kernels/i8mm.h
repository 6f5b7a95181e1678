// ARM's i8mm: one instruction multiplies two tokens by two rows, over eight inputs. Its sums are
// exact, so they equal those of dot.h.
#pragma once

#include "simd.h"

#if defined(SIMD_NEON) && defined(FOREDRAFT_EXTENSION)
#define DOT_I8MM
#endif

namespace foredraft {
namespace {

// Two vectors with four inputs of four rows become two with eight inputs of two rows.
template <int N>
INLINE void pair_rows(I32 (&levels)[N]) {
#ifdef DOT_I8MM
  UNROLL for (int i = 0; i < N; i += 2) {
    const I32 a = levels[i], b = levels[i + 1];
    levels[i] = vzip1q_s32(a, b);
    levels[i + 1] = vzip2q_s32(a, b);
  }
#endif
}

// The integer sums of a tile over some steps of four inputs, with levels from `pair_rows`.
template <int Steps, int T, int V, class Start, class Values, class Levels, class Begin>
INLINE void sum_paired(I32 (&sums)[T][V], int first, Start start, Values values, Levels levels,
                       Begin begin_step) {
#ifdef DOT_I8MM
  static_assert(T % 2 == 0);
  I32 squares[T / 2][V][2];  // Each is [token][row].
  UNROLL for (int pair = 0; pair < T / 2; ++pair) {
    const int32_t a = start(2 * pair), b = start(2 * pair + 1);
    UNROLL for (int i = 0; i < 2 * V; ++i) squares[pair][i / 2][i % 2] = I32{a, a, b, b};
  }
  UNROLL for (int i = first; i < first + Steps; i += 2) {
    int8x16_t inputs[T / 2];
    UNROLL for (int pair = 0; pair < T / 2; ++pair) {
      inputs[pair] =
          vcombine_s8(vld1_s8(values(2 * pair) + 4 * i), vld1_s8(values(2 * pair + 1) + 4 * i));
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      begin_step(i + half);
      UNROLL for (int v = 0; v < V; ++v) {
        const I32 weights = levels(i + half, v);
        UNROLL for (int pair = 0; pair < T / 2; ++pair) {
          asm(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
              : "+w"(squares[pair][v][half])
              : "w"(inputs[pair]), "w"(weights));
        }
      }
    }
  }
  UNROLL for (int i = 0; i < T / 2 * V; ++i) {
    const int pair = i / V, v = i % V;
    const int64x2_t front = (int64x2_t)squares[pair][v][0], back = (int64x2_t)squares[pair][v][1];
    sums[2 * pair][v] = (I32)vzip1q_s64(front, back);
    sums[2 * pair + 1][v] = (I32)vzip2q_s64(front, back);
  }
#endif
}

}  // namespace
}  // namespace foredraft
