// The bfloat16 mode: bfloat16 weights times inputs that are rounded to bfloat16. Sums are float32.
#pragma once

#include "floats.h"

namespace foredraft {
namespace {

// The bits of the nearest bfloat16, with ties to even, in the high half. A NaN stays one.
INLINE U32 round_to_bf16(F32 x) {
  const U32 rounded = (U32)x + 0x7fffu + ((U32)x >> 16 & 1u);
  return (U32)select(x == x, (F32)rounded, splat(__builtin_nanf(""))) & 0xffff0000u;
}

struct Bf16Instructions;

// Without the CPU's instructions, the rounded inputs are multiplied as float32.
struct Bf16Dot : Floats<FloatType::bf16> {
  static constexpr const char* kName = "bf16_dot";
  using Extended = Bf16Instructions;

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    UNROLL for (int i = 0; i < kBlock / kWidth; ++i) {
      store(out.values + i * kWidth, round_to_bf16(x[i]));
    }
  }
};

#ifdef FOREDRAFT_EXTENSION
// Each lane adds two weights times two inputs. Both instructions flush subnormals to zero, and
// ARM's rounds to odd, so the last bits differ from those of other kernel sets.
INLINE void accumulate_pairs(F32& sum, I32 weights, I32 inputs) {
#ifdef SIMD_AVX512
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
  asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(weights), "w"(inputs));
#endif
}

struct Bf16Instructions : Bf16Dot {
  static constexpr int kWideningTiles = 0;

  struct Inputs {
    uint16_t values[kBlock];
  };

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    UNROLL for (int i = 0; i < kBlock / kWidth; ++i) {
      store(out.values + i * kWidth, __builtin_convertvector(round_to_bf16(x[i]) >> 16, U16));
    }
  }

  static void add_products(const Product& product, float* sums) {
    add_tiles<Bf16Instructions>(product, sums);
  }

  template <int T, int P>
  static NOINLINE void multiply_tile(const Tile& given) {
    constexpr int V = P * kParts;
    const Tile tile = given;
    size_t ahead = tile.prefetch_from;
    F32 sums[T][V];
    UNROLL for (int i = 0; i < T * V; ++i) sums[i / V][i % V] = F32{};
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      const uint16_t* x = reinterpret_cast<const uint16_t*>(inputs_of<Inputs>(tile, block));
      const size_t end = panel_bytes(block + 1);
      NO_UNROLL for (size_t at = end - kBlockBytes; at != end; at += kPairBytes, x += 2) {
        prefetch_line<P>(tile, ahead);
        I32 weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          weights[v] = load<I32>(tile.panels[v / kParts] + at + v % kParts * kWidth * 4);
        }
        UNROLL for (int t = 0; t < T; ++t) {
          const I32 inputs = splat(load<int32_t>(x + t * kBlock));
          UNROLL for (int v = 0; v < V; ++v) accumulate_pairs(sums[t][v], weights[v], inputs);
        }
      }
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int v = 0; v < V; ++v) {
        float* total = tile.sums + t * kSumsStride + v * kWidth;
        store(total, load(total) + sums[t][v]);
      }
    }
  }
};
#endif

REGISTER_FORMAT(Bf16Dot);

}  // namespace
}  // namespace foredraft
