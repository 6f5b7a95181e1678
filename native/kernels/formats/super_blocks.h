// GGUF's K types. A super-block of 256 weights has a small integer scale for each sub-block,
// perhaps an integer minimum too, and a float unit for each of the two kinds:
//
//   weight = unit * scale * (level - zero) + minimum_unit * minimum
//
// Integer sums are multiplied by the integer scales, which is exact in every kernel set, and the
// units are applied once a super-block.
#pragma once

#include "chunks.h"
#include "lanes.h"
#include "levels.h"

namespace foredraft {
namespace {

// A format, from a description D of its stored block:
//
//   kName, kStored, kWords, kZero, levels(lanes, k)     As for `Blocks`.
//   kLevels, kBits                Where the levels begin, and the bits of each.
//   kSub, kHasMinimum
//   scales(lanes, sub), minimums(lanes, sub)            Of sub-blocks sub to sub + 3, a byte each.
//   unit(lanes), minimum_unit(lanes)
//
// Scales are signed if the type has no minimum. A panel holds the levels as levels.h arranges them.
template <class D>
struct SuperBlocks : FormatDefaults {
  using Extended = ExtendedChunks<SuperBlocks>;
  using Packed = PackedLevels<D::kBits>;
  static constexpr const char* kName = D::kName;
  static constexpr Arithmetic kArithmetic = Arithmetic::nibbles;
  static constexpr StoredBlock kStored = D::kStored;
  static constexpr int kBlock = kChunkInputs, kSub = D::kSub, kSubs = kBlock / kSub;
  static constexpr size_t kStoredBytes = kLanes * kStored.bytes;
  static constexpr int kRun = least(kSub, longest_run((1 << D::kBits) - D::kZero));
  static constexpr int kOffset = D::kZero;
  static_assert(!D::kHasMinimum || !kOffset);

  struct Inputs {
    int8_t values[kBlock];
    float scales[kInputBlocks];
    union {
      float totals[kSubs];    // Of the scaled values, which the minimums multiply.
      int32_t starts[kSubs];  // Of the integer sums, to cancel the zero level.
    };
  };

  struct alignas(kLine) Scales {
    uint32_t scales[kSubs][kSumsStride];  // As `weigh` takes them.
    float minimums[kSubs][kSumsStride];
    float unit[kSumsStride], minimum_unit[kSumsStride];
  };

  static constexpr size_t panel_bytes(int blocks) { return blocks * kStoredBytes; }

  // Of the packed levels of one block of inputs, in a panel's super-block.
  static constexpr int levels_offset(int block, int lane) {
    return D::kLevels * kLanes + block * D::kBits * kLine + lane * 4;
  }

  static void pack(const char* rows, int count, int inputs, char* panel) {
    const size_t blocks = inputs / kBlock;
    for (size_t index = 0; index < blocks; ++index, panel += kStoredBytes) {
      alignas(kLine) char stored[kStoredBytes];
      if (count < kLanes) std::memset(stored, 0, kStoredBytes);
      interleave_block<D>(rows + index * kStored.bytes, count, blocks * kStored.bytes, stored);
      std::memcpy(panel, stored, kStoredBytes);
      NO_UNROLL for (int block = 0; block < kInputBlocks; ++block) {
        NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
          U32 levels[kSteps];
          UNROLL_STEPS for (int i = 0; i < kSteps; ++i) {
            levels[i] = D::levels({stored, lane}, block * kInputBlock + 4 * i);
          }
          Packed::write(levels, panel + levels_offset(block, lane));
        }
      }
    }
  }

  static NOINLINE void widen(const char* panel, int first, int end, float* wide) {
    for (int index = first; index < end; ++index) {
      const char* stored = panel + panel_bytes(index);
      UnpackedLevels unpacked;
      unpack<SuperBlocks, Source::unpacked>(stored, kInputBlocks, 0, unpacked);
      NO_UNROLL for (int k = 0; k < kBlock; k += 4, wide += 4 * kLanes) {
        NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
          const Lanes lanes{stored, lane};
          const int sub = k / kSub;
          const U32 levels = load<U32>(unpacked.words[k / kInputBlock][k / 4 % kSteps] + lane);
          const F32 scale = D::unit(lanes) * signed_byte(D::scales(lanes, sub & ~3), sub);
          UNROLL for (int i = 0; i < 4; ++i) {
            F32 weight = scale * (unsigned_byte(levels, i) - float(D::kZero));
            if constexpr (D::kHasMinimum) {
              weight += D::minimum_unit(lanes) * unsigned_byte(D::minimums(lanes, sub & ~3), sub);
            }
            store(wide + i * kLanes + lane, weight);
          }
        }
      }
    }
  }

  static INLINE void prepare(F32 (&all)[kBlock / kWidth], const float*, int, Inputs& out) {
    constexpr int kVectors = kInputBlock / kWidth, kOwn = kInputBlock / kSub;
    NO_UNROLL for (int block = 0; block < kInputBlocks; ++block) {
      F32 x[kVectors];
      UNROLL for (int i = 0; i < kVectors; ++i) x[i] = all[block * kVectors + i];
      out.scales[block] = round_block(x, out.values + block * kInputBlock);
      UNROLL for (int i = 0; i < kOwn; ++i) {
        const InputTotals totals = totals_of<kVectors / kOwn>(x + i * kVectors / kOwn);
        if constexpr (D::kHasMinimum) {
          out.totals[block * kOwn + i] = out.scales[block] * (totals.front + totals.back);
        } else {
          out.starts[block * kOwn + i] = dot_start(kArithmetic, D::kZero, totals);
        }
      }
    }
  }

  static void add_products(const Product& product, float* sums) {
    add_chunks<SuperBlocks>(product, sums);
  }

  static NOINLINE void decode(const char* stored, int, int first, Scales& out) {
    NO_UNROLL for (int lane = 0, column = first; lane < kLanes; lane += kWidth, column += kWidth) {
      const Lanes lanes{stored, lane};
      UNROLL for (int sub = 0; sub < kSubs; sub += 4) {
        const U32 scales = D::scales(lanes, sub);
        UNROLL for (int i = 0; i < 4; ++i) {
          store(out.scales[sub + i] + column, sum_scale<!D::kHasMinimum>(scales, i));
        }
        if constexpr (D::kHasMinimum) {
          const U32 minimums = D::minimums(lanes, sub);
          UNROLL for (int i = 0; i < 4; ++i) {
            store(out.minimums[sub + i] + column, unsigned_byte(minimums, i));
          }
        }
      }
      store(out.unit + column, D::unit(lanes));
      if constexpr (D::kHasMinimum) store(out.minimum_unit + column, D::minimum_unit(lanes));
    }
  }

  static INLINE I32 levels(const char* stored, int block, int lane, int i) {
    return (I32)Packed::read(stored + levels_offset(block, lane), i);
  }

  static constexpr int sub_of(int block, int run) {
    return block * (kInputBlock / kSub) + run * kRun / kSub;
  }
  static INLINE int32_t start(const Inputs& x, int block, int run) {
    return x.starts[sub_of(block, run)];
  }

  template <int T, int V>
  static INLINE void add_block(const Inputs* x, const Scales& w, int block, int column,
                               const I32 (&earlier)[T][V], const I32 (&sums)[T][V],
                               F32 (&totals)[T][V]) {
    UNROLL for (int i = 0; i < T * V; ++i) {
      const int t = i / V, v = i % V;
      const auto scale = [&](int run) {
        return load<U32>(w.scales[sub_of(block, run)] + column + v * kWidth);
      };
      const Weighted sum = kRun == kInputBlock
                               ? weigh(sums[t][v], scale(0))
                               : weigh(sums[t][v], scale(1), weigh(earlier[t][v], scale(0)));
      totals[t][v] = fma(to_float(sum), splat(x[t].scales[block]), totals[t][v]);
    }
  }

  template <int T, int V>
  static INLINE void finish(const Inputs* x, const Scales& w, int column, const F32 (&totals)[T][V],
                            float* out) {
    F32 minimums[T][V];
    if constexpr (D::kHasMinimum) {
      UNROLL for (int i = 0; i < T * V; ++i) minimums[i / V][i % V] = F32{};
#if defined(SIMD_AVX512) || defined(SIMD_AVX2)
      UNROLL
#else
      NO_UNROLL  // For ARM, GCC would load all the sub-blocks first, and spill them.
#endif
      for (int sub = 0; sub < kSubs; ++sub) {
        F32 own[V];
        UNROLL for (int v = 0; v < V; ++v) own[v] = load(w.minimums[sub] + column + v * kWidth);
        UNROLL for (int t = 0; t < T; ++t) {
          const F32 total = splat(x[t].totals[sub]);
          UNROLL for (int v = 0; v < V; ++v) accumulate(minimums[t][v], own[v], total);
        }
      }
    }
    UNROLL for (int i = 0; i < T * V; ++i) {
      const int t = i / V, v = i % V, lane = column + v * kWidth;
      float* place = out + t * kSumsStride + lane;
      F32 sum = fma(totals[t][v], load(w.unit + lane), load(place));
      if constexpr (D::kHasMinimum) sum = fma(minimums[t][v], load(w.minimum_unit + lane), sum);
      store(place, sum);
    }
  }
};

}  // namespace
}  // namespace foredraft
