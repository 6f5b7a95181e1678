// int5, which is quantized at load as int4 is (rotated.h), with one more bit a weight.
//
// A panel has, for each block, its scales as bf16 [lane] and then two runs of packed levels.
#pragma once

#include "chunks.h"
#include "levels.h"
#include "rotated.h"

namespace foredraft {
namespace {

struct Int5 : FormatDefaults {
  using Extended = ExtendedChunks<Int5>;
  using Packed = PackedLevels<5>;
  static constexpr const char* kName = "int5";
  static constexpr Arithmetic kArithmetic = Arithmetic::nibbles;
  static constexpr int kOffset = 16;  // On each level.
  static constexpr int kBlock = kRotatedBlock, kRun = kInputBlock;
  static constexpr size_t kScaleBytes = 2 * kLanes, kBlockBytes = kScaleBytes + 2 * 5 * kLine;
  static constexpr float kReach[] = {-15.2f, -15.7f, -16.2f, -16.7f};

  struct Inputs {
    int8_t values[kBlock];
    float scales[2];
    int32_t starts[2];
  };

  struct alignas(kLine) Scales {
    float scales[kChunkInputs / kBlock][kSumsStride];
  };

  static constexpr size_t panel_bytes(int blocks) { return blocks * kBlockBytes; }

  // Here and below, `half` counts runs of 32 inputs.
  static constexpr size_t levels_offset(unsigned half, int lane) {
    return panel_bytes(half / 2) + kScaleBytes + half % 2 * 5 * kLine + lane * 4;
  }

  static INLINE F32 load_scales(const char* panel, int block, int lane) {
    return low_bf16(__builtin_convertvector(load<U16>(panel + panel_bytes(block) + 2 * lane), U32));
  }

  static void quantize(const float* wide, const float* channel_scales, int blocks, char* panel) {
    for (int block = 0; block < blocks; ++block, wide += kBlock * kLanes) {
      NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        F32 w[kBlock];
        scale_and_rotate(wide + lane, channel_scales + block * kBlock, w);
        const F32 scale = fitted_scale<kOffset>(w, kReach), unit = reciprocal(scale);
        store(panel + panel_bytes(block) + 2 * lane,
              __builtin_convertvector(stored_scale(scale, w) >> 16, U16));
        NO_UNROLL for (int half = 0; half < 2; ++half) {
          U32 levels[kSteps] = {};
          NO_UNROLL for (int step = 0; step < kSteps; ++step) {
            UNROLL for (int i = 0; i < 4; ++i) {
              const F32 level = w[half * kRun + 4 * step + i] * unit;
              levels[step] |= (U32)(to_int(clamp(level, -kOffset, kOffset - 1)) + kOffset) << 8 * i;
            }
          }
          Packed::write(levels, panel + levels_offset(2 * block + half, lane));
        }
      }
    }
  }

  static NOINLINE void widen(const char* panel, int first, int end, float* wide) {
    for (int k = first * kBlock; k < end * kBlock; k += 4, wide += 4 * kLanes) {
      NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        const U32 four = (U32)levels(panel, k / kRun, lane, k % kRun / 4);
        const F32 scale = load_scales(panel, k / kBlock, lane);
        UNROLL for (int i = 0; i < 4; ++i) {
          store(wide + i * kLanes + lane, (unsigned_byte(four, i) - float(kOffset)) * scale);
        }
      }
    }
  }

  static constexpr auto restore = restore_rotated;

  static INLINE void prepare(F32 (&all)[kRotatedVectors], const float* channel_scales, int first,
                             Inputs& out) {
    rotate_inputs(all, channel_scales + first);
    UNROLL for (int half = 0; half < 2; ++half) {
      F32 x[kRun / kWidth];
      UNROLL for (int i = 0; i < kRun / kWidth; ++i) x[i] = all[half * kRun / kWidth + i];
      out.scales[half] = round_to_bytes(x, x[0][0] * 0.0f, out.values + half * kRun);
      out.starts[half] = dot_start(kArithmetic, kOffset, totals_of<kRun / kWidth>(x));
    }
  }

  static void add_products(const Product& product, float* sums) { add_chunks<Int5>(product, sums); }

  static INLINE void decode(const char* stored, int halves, int column, Scales& out) {
    NO_UNROLL for (int block = 0; block < halves / 2; ++block) {
      UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        store(out.scales[block] + column + lane, load_scales(stored, block, lane));
      }
    }
  }

  static INLINE I32 levels(const char* stored, int half, int lane, int i) {
    return (I32)Packed::read(stored + levels_offset(half, lane), i);
  }

  static INLINE int32_t start(const Inputs& x, unsigned half, int) { return x.starts[half % 2]; }

  template <int T, int V>
  static INLINE void add_block(const Inputs* x, const Scales& w, unsigned half, int column,
                               const I32 (&)[T][V], const I32 (&sums)[T][V], F32 (&totals)[T][V]) {
    UNROLL for (int i = 0; i < T * V; ++i) {
      const int t = i / V, v = i % V;
      const F32 sum = to_float(dot_finish<kArithmetic>(sums[t][v]));
      const F32 scale = load(w.scales[half / 2] + column + v * kWidth);
      totals[t][v] = fma(sum * scale, splat(x[t].scales[half % 2]), totals[t][v]);
    }
  }

  template <int T, int V>
  static INLINE void finish(const Inputs*, const Scales&, int column, const F32 (&totals)[T][V],
                            float* out) {
    add_totals(totals, out + column);
  }
};

REGISTER_FORMAT(Int5);

}  // namespace
}  // namespace foredraft
