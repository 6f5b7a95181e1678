// GGUF's Q4_1: weight = scale * level + minimum, with levels from 0 to 15, in blocks of 32 inputs.
//
// A stored block is its scale and its minimum as f16, and 16 bytes. Byte i holds the level of input
// i in its low half, and that of input 16 + i in its high half. In a panel, a block is a line of 16
// scales and 16 minimums, and then those bytes as [byte / 4][lane][4].
#pragma once

#include "format.h"

namespace foredraft {
namespace {

struct Q4_1 : FormatDefaults {
  static constexpr const char* kName = "q4_1";
  static constexpr Arithmetic kArithmetic = Arithmetic::nibbles;
  static constexpr int kBlock = 32, kLevelLines = 4;
  static constexpr StoredBlock kStored{kBlock, 20};
  static constexpr size_t kBlockBytes = kLanes * kStored.bytes;
  static constexpr int kChunkBlocks = kChunkBytes / kBlockBytes;
  static constexpr int kBlockPrefetches = 1 + kLevelLines;

  struct Inputs {
    int8_t values[kBlock];
    float scale;
    float total;  // Of the values, which the minimum multiplies.
  };

  static constexpr size_t panel_bytes(int blocks) { return blocks * kBlockBytes; }

  static INLINE F32 load_scales(const char* block, int part) {
    return load_f16(block + part * kWidth * 2);
  }
  static INLINE F32 load_minimums(const char* block, int part) {
    return load_scales(block + kLanes * 2, part);
  }
  // Four levels a lane: those of the inputs from 16 * half + 4 * line on.
  static INLINE U32 load_levels(const char* block, int line, int half, int part) {
    return load<U32>(block + (1 + line) * kLine + part * kWidth * 4) >> 4 * half & 0x0f0f0f0fu;
  }

  static void pack(const char* rows, int count, int inputs, char* panel) {
    for (int lane = 0; lane < count; ++lane) {
      char* block = panel;
      for (int k = 0; k < inputs; k += kBlock, rows += kStored.bytes, block += kBlockBytes) {
        std::memcpy(block + lane * 2, rows, 2);
        std::memcpy(block + (kLanes + lane) * 2, rows + 2, 2);
        for (int line = 1; line <= kLevelLines; ++line) {
          std::memcpy(block + line * kLine + lane * 4, rows + line * 4, 4);
        }
      }
    }
  }

  static void widen(const char* panel, int first, int end, float* wide) {
    for (int block = first; block < end; ++block, wide += kBlock * kLanes) {
      const char* at = panel + panel_bytes(block);
      for (int part = 0; part < kParts; ++part) {
        const F32 scale = load_scales(at, part), minimum = load_minimums(at, part);
        for (int k = 0; k < kBlock; ++k) {
          const U32 level = load_levels(at, k % 16 / 4, k / 16, part) >> k % 4 * 8 & 0xfu;
          store(wide + k * kLanes + part * kWidth, to_float((I32)level) * scale + minimum);
        }
      }
    }
  }

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    F32 not_finite = {}, totals;
    UNROLL for (int i = 0; i < kBlock / kWidth; ++i) not_finite += x[i] * 0.0f;
    out.scale = round_to_bytes(x, lane_sum(not_finite), out.values, totals);
    out.total = lane_sum(totals);
  }

  template <int T, int P>
  static NOINLINE void multiply_tile(const Tile& given) {
    constexpr int V = P * kParts;
    const Tile tile = given;
    size_t ahead = tile.prefetch_from;
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      const Inputs* x = inputs_of<Inputs>(tile, block);
      const size_t at = panel_bytes(block);
      I32 sums[T][V];
      UNROLL for (int i = 0; i < T * V; ++i) sums[i / V][i % V] = I32{};
      prefetch_line<P>(tile, ahead);
      _Pragma("GCC unroll 1") for (int line = 0; line < kLevelLines; ++line) {
        prefetch_line<P>(tile, ahead);
        UNROLL for (int half = 0; half < 2; ++half) {
          I32 levels[V];
          UNROLL for (int v = 0; v < V; ++v) {
            levels[v] = (I32)load_levels(tile.panels[v / kParts] + at, line, half, v % kParts);
          }
          UNROLL for (int t = 0; t < T; ++t) {
            const I32 inputs = splat(load<int32_t>(x[t].values + 16 * half + 4 * line));
            UNROLL for (int v = 0; v < V; ++v) {
              sums[t][v] = dot<kArithmetic>(sums[t][v], levels[v], inputs);
            }
          }
          if constexpr (kAccumulators <= 12) reload();
        }
      }
      reload();  // The totals stay in memory: the integer sums need the registers.
      UNROLL for (int v = 0; v < V; ++v) {
        const F32 scale = load_scales(tile.panels[v / kParts] + at, v % kParts);
        const F32 minimum = load_minimums(tile.panels[v / kParts] + at, v % kParts);
        UNROLL for (int t = 0; t < T; ++t) {
          float* total = tile.sums + t * kSumsStride + v * kWidth;
          const F32 sum =
              fma(to_float(dot_finish<kArithmetic>(sums[t][v])), scale, minimum * x[t].total);
          store(total, fma(sum, splat(x[t].scale), load(total)));
        }
      }
    }
  }
};

REGISTER_FORMAT(Q4_1);

}  // namespace
}  // namespace foredraft
