// The formats in which a weight is `scale * (level - zero) + minimum`, with a float scale and
// minimum for each block of 32 inputs. gguf.h says where each keeps those.
#pragma once

#include "chunks.h"
#include "lanes.h"

namespace foredraft {
namespace {

// A format, from a description D of its stored block:
//
//   kName, kStored, kWords, kArithmetic, kHasMinimum
//   kZero                  The level that stands for zero.
//   kCentre                What is taken from each level so that 16-bit sums stay in range: the
//                          rest must lie within 16 of zero.
//   reorder(block)         Moves bits within one row's block, before it is packed.
//   levels(lanes, k)       Those of inputs k to k + 3, a byte each. Signed for `bytes`.
//   scale(lanes, block), minimum(lanes, block)
template <class D>
struct Blocks : FormatDefaults {
  using Extended = ExtendedChunks<Blocks>;
  static constexpr const char* kName = D::kName;
  static constexpr Arithmetic kArithmetic = D::kArithmetic;
  static constexpr StoredBlock kStored = D::kStored;
  static constexpr int kBlock = kInputBlock, kRun = kBlock, kPerStored = kStored.inputs / kBlock;
  static constexpr size_t kStoredBytes = kLanes * kStored.bytes;
  static constexpr bool kSigned = kArithmetic == Arithmetic::bytes;
  static constexpr int kOffset = kSigned ? kByteOffset : D::kCentre;  // On each level.
  static_assert(D::kHasMinimum || D::kCentre == D::kZero, "only a minimum can move the centre");

  struct Inputs {
    int8_t values[kBlock];
    float scale;
    int32_t start;  // Of the integer sum, to cancel the offset in the levels.
    float total;    // Of the values, which the minimum multiplies.
  };

  struct alignas(kLine) Scales {
    float scales[kInputBlocks][kSumsStride];
    float minimums[kInputBlocks][kSumsStride];  // The weights at the level kCentre.
  };

  static constexpr size_t panel_bytes(int blocks) { return blocks / kPerStored * kStoredBytes; }

  static void pack(const char* rows, int count, int inputs, char* panel) {
    const size_t stored = inputs / kStored.inputs;
    for (size_t index = 0; index < stored; ++index, panel += kStoredBytes) {
      interleave_block<D>(rows + index * kStored.bytes, count, stored * kStored.bytes, panel);
    }
  }

  static NOINLINE void widen(const char* panel, int first, int end, float* wide) {
    for (int k = first * kBlock; k < end * kBlock; k += 4, wide += 4 * kLanes) {
      NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        const Lanes lanes{panel + k / kStored.inputs * kStoredBytes, lane};
        const int within = k % kStored.inputs;
        const U32 levels = D::levels(lanes, within);
        const F32 scale = D::scale(lanes, within / kBlock);
        const F32 minimum = D::minimum(lanes, within / kBlock);
        UNROLL for (int i = 0; i < 4; ++i) {
          const F32 scaled = scale * (signed_byte(levels, i) - float(D::kZero));
          store(wide + i * kLanes + lane, D::kHasMinimum ? scaled + minimum : scaled);
        }
      }
    }
  }

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    out.scale = round_block(x, out.values);
    const InputTotals totals = totals_of<kBlock / kWidth>(x);
    out.start = dot_start(kArithmetic, kOffset, totals);
    out.total = totals.front + totals.back;
  }

  static void add_products(const Product& product, float* sums) {
    add_chunks<Blocks>(product, sums);
  }

  static INLINE Lanes lanes_of(const char* stored, unsigned block, int lane) {
    return {stored + block / kPerStored * kStoredBytes, lane};
  }

  static INLINE void decode(const char* stored, int blocks, int column, Scales& out) {
    NO_UNROLL for (int block = 0; block < blocks; ++block) {
      UNROLL_STEPS for (int lane = 0; lane < kLanes; lane += kWidth) {
        const Lanes lanes = lanes_of(stored, block, lane);
        const F32 scale = D::scale(lanes, block % kPerStored);
        store(out.scales[block] + column + lane, scale);
        if constexpr (D::kHasMinimum) {
          const F32 minimum = D::minimum(lanes, block % kPerStored);
          store(out.minimums[block] + column + lane,
                D::kCentre == D::kZero ? minimum : fma(scale, splat(float(D::kCentre)), minimum));
        }
      }
    }
  }

  static INLINE I32 levels(const char* stored, unsigned block, int lane, int i) {
    const U32 four = D::levels(lanes_of(stored, block, lane), block % kPerStored * kBlock + 4 * i);
    return (I32)(kSigned ? four ^ kByteOffset * 0x01010101u : four);
  }

  static INLINE int32_t start(const Inputs& x, int, int) { return x.start; }

  template <int T, int V>
  static INLINE void add_block(const Inputs* x, const Scales& w, int block, int column,
                               const I32 (&)[T][V], const I32 (&sums)[T][V], F32 (&totals)[T][V]) {
    UNROLL for (int i = 0; i < T * V; ++i) {
      const int t = i / V, v = i % V, lane = column + v * kWidth;
      const F32 sum = to_float(dot_finish<kArithmetic>(sums[t][v]));
      const F32 scale = load(w.scales[block] + lane);
      const F32 term = D::kHasMinimum ? fma(sum, scale, load(w.minimums[block] + lane) * x[t].total)
                                      : sum * scale;
      totals[t][v] = fma(term, splat(x[t].scale), totals[t][v]);
    }
  }

  template <int T, int V>
  static INLINE void finish(const Inputs*, const Scales&, int column, const F32 (&totals)[T][V],
                            float* out) {
    add_totals(totals, out + column);
  }
};

}  // namespace
}  // namespace foredraft
