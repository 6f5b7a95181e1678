// Intel's AMX: one instruction multiplies up to 16 tokens by a panel, over a run of inputs. Integer
// sums are exact, so they equal those of dot.h. A "tile" here is one of its eight registers.
//
// Vector instructions run at half their rate beside it. So GGUF's types, which scale a sum for
// every 32 inputs, would gain a tenth at most, and do not use it.
#pragma once

#include "matmul.h"

#ifdef FOREDRAFT_AMX

namespace foredraft {
namespace {

constexpr int kTileRows = 16;
constexpr int kInputTiles = 4, kWeightTiles = 6;  // The first of two each. Tiles 0 to 3 hold sums.

template <int N>
INLINE void load_tile(const void* rows, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(N) : "memory");
}

template <int N>
INLINE void store_tile(void* rows, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(N) : "memory");
}

template <int Sums, int Inputs, int Weights>
INLINE void multiply_bytes() {
  asm volatile("tilezero %%tmm%c0\n\ttdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs),
               "i"(Weights));
}

template <int Sums, int Inputs, int Weights>
INLINE void accumulate_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

// Shapes this thread's tiles, by the tokens in each of the two input tiles. Sum tiles 0 and 1 go
// with the first, and 2 and 3 with the second. Another library may have shaped them since the last
// time.
NOINLINE void shape_tiles(int first_tokens, int second_tokens) {
  struct alignas(kLine) Shapes {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } wanted{1, {}, {}, {}}, current;
  for (int tile = 0; tile < 8; ++tile) {
    const bool second = tile < kInputTiles ? tile >= 2 : tile % 2;
    wanted.bytes[tile] = kLine;
    wanted.rows[tile] = tile >= kWeightTiles ? kTileRows : second ? second_tokens : first_tokens;
  }
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&wanted, &current, sizeof wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

template <int N, class Body>
INLINE void for_each_constant(Body body) {
  if constexpr (N > 1) for_each_constant<N - 1>(body);
  body(Constant<N - 1>{});
}

}  // namespace
}  // namespace foredraft
#endif
