// The bfloat16 mode: bfloat16 weights times inputs that are rounded to bfloat16. Sums are float32.
#pragma once

#include "../amx.h"
#include "floats.h"

namespace foredraft {
namespace {

// The bits of the nearest bfloat16, with ties to even, in the high half. A NaN stays one.
INLINE U32 round_to_bf16(F32 x) {
  const U32 rounded = (U32)x + 0x7fffu + ((U32)x >> 16 & 1u);
  return (U32)select(x == x, (F32)rounded, splat(__builtin_nanf(""))) & 0xffff0000u;
}

struct Bf16Instructions;
struct Bf16Amx;

// Without the CPU's instructions, the rounded inputs are multiplied as float32.
struct Bf16Dot : Floats<FloatType::bf16> {
  static constexpr const char* kName = "bf16_dot";
  using Extended = Bf16Instructions;
  using WithAmx = Bf16Amx;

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

#ifdef FOREDRAFT_AMX
// A panel's 32 inputs are a tile as they lie. One token takes this way too, since AMX rounds its
// sums otherwise than the dot product does.
struct Bf16Amx : Bf16Instructions {
  static constexpr int kRun = kLine / 2, kRunBytes = kTileRows * kLine;
  static constexpr size_t kSumsBytes = kSumsStride * sizeof(float);

  static void add_products(const Product& product, float* sums) {
    // Groups of two tiles of tokens. The last overlaps the one before it, and has sums of its own.
    const int tokens = product.tokens, groups = divide_up(tokens, 2 * kTileRows);
    const int size = divide_up(tokens, groups), rows = least(size, kTileRows);
    shape_tiles(rows, most(size - rows, 1));
    alignas(kLine) float last[2 * kTileRows * kSumsStride];
    std::memset(last, 0, size * kSumsBytes);
    const int step = divide_up(kTileRows, groups);
    for (int block = 0; block < product.blocks; block += kChunkBlocks) {
      const int end = least(block + kChunkBlocks, product.blocks);
      for (int group = 0; group < groups; ++group) {
        const int token = least(group * size, tokens - size);
        const size_t ahead = groups > 1 ? kChunkBytes + group * step * kLine : kPrefetchBytes;
        const Tile tile{{product.panels[0], product.panels[1]},
                        block,
                        end,
                        static_cast<const Inputs*>(product.inputs) + token,
                        tokens,
                        group + 1 < groups ? sums + token * kSumsStride : last,
                        ahead,
                        size_t(step)};
        size > rows ? multiply_group<2>(tile) : multiply_group<1>(tile);
      }
    }
    std::memcpy(sums + (tokens - size) * kSumsStride, last, size * kSumsBytes);
  }

  // For each run, it prefetches `prefetch_step` lines that lie `prefetch_from` bytes further on.
  template <int Halves>
  static INLINE void multiply_group(const Tile& tile) {
    const auto sums_of = [&](int n) {
      return tile.sums + n / 2 * kTileRows * kSumsStride + n % 2 * kLanes;
    };
    for_each_constant<2 * Halves>(
        [&](auto n) { load_tile<n.value>(sums_of(n.value), kSumsBytes); });
    for (int run = 2 * tile.first_block; run < 2 * tile.end_block; ++run) {
      const Inputs* const x = inputs_of<Inputs>(tile, run / 2);
      const size_t at = size_t(run) * kRunBytes;
      for (size_t line = 0; line < tile.prefetch_step; ++line) {
        for (const char* panel : tile.panels) {
          prefetch(uintptr_t(panel) + at + tile.prefetch_from + line * kLine);
        }
      }
      for_each_constant<2 * Halves>([&](auto n) {
        constexpr int kHalf = n.value / 2, kPanel = n.value % 2;
        if constexpr (kHalf == 0) load_tile<kWeightTiles + kPanel>(tile.panels[kPanel] + at, kLine);
        if constexpr (kPanel == 0) {
          load_tile<kInputTiles + kHalf>(x[kHalf * kTileRows].values + run % 2 * kRun, sizeof *x);
        }
        accumulate_bf16<n.value, kInputTiles + kHalf, kWeightTiles + kPanel>();
      });
    }
    for_each_constant<2 * Halves>(
        [&](auto n) { store_tile<n.value>(sums_of(n.value), kSumsBytes); });
  }
};
#endif

REGISTER_FORMAT(Bf16Dot);

}  // namespace
}  // namespace foredraft
