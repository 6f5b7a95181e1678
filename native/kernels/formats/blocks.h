// The kernels of all formats in which a weight is `scale * (level - zero) + minimum`, with a scale
// and a minimum for each sub-block of 16 or 32 inputs. gguf.h says where each keeps those.
//
// A panel holds its 16 rows' stored blocks bit for bit, with each field as [lane]. One or two
// tokens are multiplied straight from there. For more, a chunk is first unpacked into the L1 cache,
// where tiles that many formats share work on it. Both ways add the same terms in the same order.
#pragma once

#include "format.h"

namespace foredraft {
namespace {

// Up to kStoredTokens are multiplied without unpacking. The portable dot product is long, so there
// the blocks of a stored block stay a loop, and that code is made only once.
#ifdef FOREDRAFT_PORTABLE
#define UNROLL_BLOCKS NO_UNROLL
constexpr int kStoredTokens = 1;
#else
#define UNROLL_BLOCKS UNROLL
constexpr int kStoredTokens = 2;
#endif

constexpr int kInputBlock = 32;     // Inputs that are rounded with one scale.
constexpr int kUnpackedBlocks = 8;  // Of those, in a chunk.

// One vector of lanes of a stored block. Offsets are bytes into the block of one row.
struct Lanes {
  const char* block;
  int first;

  INLINE U32 word(int offset) const { return load<U32>(block + offset * kLanes + first * 4); }
  INLINE F32 half(int offset) const { return load_f16(block + offset * kLanes + first * 2); }
  INLINE U32 two_bytes(int offset) const {
    return __builtin_convertvector(load<U16>(block + offset * kLanes + first * 2), U32);
  }
  INLINE U32 byte(int offset) const {
    return (U32)load_i8(block + offset * kLanes + first) & 0xffu;
  }
};

// The bytes of a stored block that are read as words. The fields outside them have one size.
struct Words {
  int first, end, other_bytes;
};

// What formats must have in common to share tiles.
template <int SubBlock, bool HasMinimum, Arithmetic A = Arithmetic::nibbles>
struct Scheme {
  static constexpr int kSub = SubBlock, kSubs = kInputBlock / SubBlock;
  static constexpr bool kHasMinimum = HasMinimum;
  static constexpr Arithmetic kArithmetic = A;

  struct Inputs {
    int8_t values[kInputBlock];
    float scale;
    int32_t start[kSubs];  // Of the integer sum, to cancel the offset in the levels.
    float total[kSubs];    // Of the values, which the minimum multiplies.
  };

  // One block of inputs of two panels.
  struct alignas(kLine) Unpacked {
    uint32_t levels[kInputBlock / 4][kSumsStride];
    float scales[kSubs][kSumsStride], minimums[HasMinimum ? kSubs : 1][kSumsStride];
  };

  static INLINE I32 four_inputs(const Inputs& x, int k) {
    return splat(load<int32_t>(x.values + k));
  }

  static INLINE F32 add_sub_block(F32 total, I32 sum, F32 scale, F32 minimum, const Inputs& x,
                                  int sub) {
    const F32 levels = to_float(dot_finish<A>(sum));
    const F32 term = HasMinimum ? fma(levels, scale, minimum * x.total[sub]) : levels * scale;
    return fma(term, splat(x.scale), total);
  }
};

// A chunk that has been unpacked, and the tokens that the next tile takes.
template <class S>
struct Chunk {
  const typename S::Unpacked* weights;
  int blocks;
  const typename S::Inputs* inputs;  // At the first token, in the first block.
  int all_tokens;
  float* sums;
  uintptr_t ahead[2];  // What to prefetch next, of each panel.
  size_t step;
};

constexpr int kTileVectors = most(kParts, 2), kTileColumns = kTileVectors * kWidth;
constexpr int kBlockTileTokens = kWidth == 16 ? 6 : 4;
// For a block of each panel: how often a tile prefetches, and how often unpacking does.
constexpr int kTilePrefetches = kInputBlock / 4, kUnpackPrefetches = 4;

template <class S, int T>
NOINLINE void multiply_unpacked(const Chunk<S>& given) {
  constexpr int V = kTileVectors, P = kTileColumns / kLanes;
  const Chunk<S> chunk = given;
  NO_UNROLL for (int column = 0; column < kSumsStride; column += kTileColumns) {
    uintptr_t ahead[P];
    UNROLL for (int p = 0; p < P; ++p) ahead[p] = given.ahead[column / kLanes + p];
    const typename S::Inputs* x = chunk.inputs;
    for (int block = 0; block < chunk.blocks; ++block, x += chunk.all_tokens) {
      const typename S::Unpacked& w = chunk.weights[block];
      NO_UNROLL for (int sub = 0; sub < S::kSubs; ++sub) {
        I32 sums[T][V];
        UNROLL for (int i = 0; i < T * V; ++i) sums[i / V][i % V] = splat(x[i / V].start[sub]);
        NO_UNROLL for (int k = sub * S::kSub; k != (sub + 1) * S::kSub; k += 4) {
          I32 levels[V];
          UNROLL for (int p = 0; p < P; ++p) prefetch(ahead[p] += chunk.step);
          UNROLL for (int v = 0; v < V; ++v) {
            levels[v] = load<I32>(w.levels[0] + k * (kSumsStride / 4) + column + v * kWidth);
          }
          UNROLL for (int t = 0; t < T; ++t) {
            const I32 inputs = S::four_inputs(x[t], k);
            UNROLL for (int v = 0; v < V; ++v) {
              sums[t][v] = dot<S::kArithmetic>(sums[t][v], levels[v], inputs);
            }
          }
        }
        reload();  // The totals stay in memory: the integer sums need the registers.
        UNROLL for (int v = 0; v < V; ++v) {
          const int lane = column + v * kWidth;
          const F32 scale = load(w.scales[sub] + lane);
          const F32 minimum = S::kHasMinimum ? load(w.minimums[sub] + lane) : F32{};
          UNROLL for (int t = 0; t < T; ++t) {
            float* total = chunk.sums + t * kSumsStride + lane;
            store(total, S::add_sub_block(load(total), sums[t][v], scale, minimum, x[t], sub));
          }
        }
      }
    }
  }
}

template <class S>
using Unpack = void (*)(const char* stored, int blocks, typename S::Unpacked* out, int column,
                        uintptr_t ahead, size_t step);

// `chunk_bytes` is what a whole chunk takes of a panel.
template <class S>
NOINLINE void multiply_tokens(const Product& product, Unpack<S> unpack, size_t chunk_bytes,
                              float* sums) {
  const int tokens = product.tokens, tiles = divide_up(tokens, kBlockTileTokens);
  const int short_tile = tokens / tiles, long_tiles = tokens % tiles;
  // The steps of a chunk take turns at prefetching the next, so the memory bus is never idle.
  const int turns = kUnpackPrefetches + tiles * kTilePrefetches;
  const size_t step = divide_up(chunk_bytes, kUnpackedBlocks * turns);
  typename S::Unpacked weights[kUnpackedBlocks];
  size_t at = 0;
  for (int block = 0; block < product.blocks; block += kUnpackedBlocks, at += chunk_bytes) {
    const int blocks = least(kUnpackedBlocks, product.blocks - block);
    const auto* inputs = static_cast<const typename S::Inputs*>(product.inputs);
    Chunk<S> chunk{weights, blocks, inputs + size_t(block) * tokens, tokens, sums, {}, step};
    for (int p = 0; p < 2; ++p) {
      const uintptr_t ahead = uintptr_t(product.panels[p]) + at + kPrefetchBytes;
      unpack(product.panels[p] + at, blocks, weights, p * kLanes, ahead, step);
      chunk.ahead[p] = ahead + blocks * kUnpackPrefetches * step;
    }
    for (int tile = 0; tile < tiles; ++tile) {
      const int count = short_tile + (tile < long_tiles);
      with_constant<kBlockTileTokens>(
          count, [&](auto n) { multiply_unpacked<S, most(decltype(n)::value, 2)>(chunk); });
      chunk.inputs += count;
      chunk.sums += count * kSumsStride;
      for (uintptr_t& ahead : chunk.ahead) ahead += blocks * kTilePrefetches * step;
    }
  }
}

// A format, from a description D of its stored block:
//
//   kName, kStored, kWords
//   S                      Its Scheme.
//   kZero                  The level that stands for zero.
//   kCentre                What is taken from each level so that 16-bit sums stay in range: the
//                          rest must lie within 512 / sub-block of zero.
//   reorder(block)         Moves bits within one row's block, before it is packed.
//   levels(lanes, k)       Those of inputs k to k + 3, a byte each. Signed for `bytes`.
//   scale(lanes, sub), minimum(lanes, sub)
template <class D>
struct Blocks : FormatDefaults {
  using S = typename D::S;
  using Inputs = typename S::Inputs;
  static constexpr const char* kName = D::kName;
  static constexpr Arithmetic kArithmetic = S::kArithmetic;
  static constexpr StoredBlock kStored = D::kStored;
  static constexpr int kBlock = kInputBlock, kPerStored = kStored.inputs / kBlock;
  static constexpr size_t kStoredBytes = kLanes * kStored.bytes;
  static constexpr bool kSigned = kArithmetic == Arithmetic::bytes;
  static_assert(S::kHasMinimum || D::kCentre == D::kZero, "only a minimum can move the centre");

  static constexpr size_t panel_bytes(int blocks) { return blocks / kPerStored * kStoredBytes; }

  static void pack(const char* rows, int count, int inputs, char* panel) {
    const size_t stored = inputs / kStored.inputs;
    for (size_t index = 0; index < stored; ++index, panel += kStoredBytes) {
      for (int lane = 0; lane < count; ++lane) {
        char block[kStored.bytes];
        std::memcpy(block, rows + (lane * stored + index) * kStored.bytes, kStored.bytes);
        D::reorder(block);
        const auto spread = [&](int first, int end, auto size) {
          constexpr int kSize = decltype(size)::value;
          for (int at = first; at < end; at += kSize) {
            std::memcpy(panel + at * kLanes + lane * kSize, block + at, kSize);
          }
        };
        spread(0, D::kWords.first, Constant<D::kWords.other_bytes>{});
        spread(D::kWords.first, D::kWords.end, Constant<4>{});
        spread(D::kWords.end, kStored.bytes, Constant<D::kWords.other_bytes>{});
      }
    }
  }

  static NOINLINE void widen(const char* panel, int first, int end, float* wide) {
    for (int k = first * kBlock; k < end * kBlock; k += 4, wide += 4 * kLanes) {
      NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        const Lanes lanes{panel + k / kStored.inputs * kStoredBytes, lane};
        const int within = k % kStored.inputs;
        const U32 levels = D::levels(lanes, within);
        const F32 scale = D::scale(lanes, within / S::kSub);
        const F32 minimum = D::minimum(lanes, within / S::kSub);
        UNROLL for (int i = 0; i < 4; ++i) {
          const F32 scaled = scale * to_float(((I32)(levels << (24 - 8 * i)) >> 24) - D::kZero);
          store(wide + i * kLanes + lane, S::kHasMinimum ? scaled + minimum : scaled);
        }
      }
    }
  }

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    constexpr int kVectors = S::kSub / kWidth;
    F32 not_finite = {};
    UNROLL for (int i = 0; i < kBlock / kWidth; ++i) not_finite += x[i] * 0.0f;
    out.scale = round_to_bytes(x, any(not_finite != 0.0f) ? __builtin_nanf("") : 0, out.values);
    UNROLL for (int sub = 0; sub < S::kSubs; ++sub) {
      const InputTotals totals = totals_of<kVectors>(x + sub * kVectors);
      out.start[sub] = dot_start(kArithmetic, kSigned ? kByteOffset : D::kCentre, totals);
      out.total[sub] = totals.front + totals.back;
    }
  }

  static INLINE I32 operand(const Lanes& lanes, int k) {
    const U32 levels = D::levels(lanes, k);
    return (I32)(kSigned ? levels ^ kByteOffset * 0x01010101u : levels);
  }

  // The weight at the level kCentre.
  static INLINE F32 centred_minimum(const Lanes& lanes, int sub, F32 scale) {
    const F32 minimum = D::minimum(lanes, sub);
    return D::kCentre == D::kZero ? minimum : fma(scale, splat(float(D::kCentre)), minimum);
  }

  static NOINLINE void unpack(const char* stored, int blocks, typename S::Unpacked* out, int column,
                              uintptr_t ahead, size_t step) {
    for (int first = 0; first < blocks; first += kPerStored, stored += kStoredBytes) {
      NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        const Lanes lanes{stored, lane};
        UNROLL_BLOCKS for (int block = 0; block < kPerStored; ++block) {
          typename S::Unpacked& w = out[first + block];
          UNROLL for (int i = 0; i < kUnpackPrefetches / kParts; ++i) prefetch(ahead += step);
          UNROLL for (int k = 0; k < kBlock; k += 4) {
            store(w.levels[k / 4] + column + lane, operand(lanes, block * kBlock + k));
          }
          UNROLL for (int sub = 0; sub < S::kSubs; ++sub) {
            const F32 scale = D::scale(lanes, block * S::kSubs + sub);
            store(w.scales[sub] + column + lane, scale);
            if constexpr (S::kHasMinimum) {
              store(w.minimums[sub] + column + lane,
                    centred_minimum(lanes, block * S::kSubs + sub, scale));
            }
          }
        }
      }
    }
  }

  // Some stored blocks from byte `at` on, in the tile of columns from `column` on, times T tokens.
  template <int T>
  static NOINLINE void multiply_stored(const char* const* panels, int column, size_t at, int blocks,
                                       const Inputs* x, float* sums) {
    constexpr int V = kTileVectors, P = kTileColumns / kLanes;
    // Each tile prefetches its share of both panels, evenly, which keeps two streams going.
    constexpr int kShare = kStoredBytes / kPerStored * P / 2, kSteps = kBlock / 4;
    constexpr int kPrefetches = divide_up(kShare, kLine);
    const size_t from = at + kPrefetchBytes + column / kTileColumns * blocks * kShare;
    uintptr_t ahead[2] = {uintptr_t(panels[0]) + from, uintptr_t(panels[1]) + from};
    const char* stored[P];
    UNROLL for (int p = 0; p < P; ++p) stored[p] = panels[column / kLanes + p] + at;
    const auto lanes = [&](int v) { return Lanes{stored[v / kParts], v % kParts * kWidth}; };
    const auto place = [&](int i) { return sums + i / V * kSumsStride + column + i % V * kWidth; };
    F32 totals[T * V];
    UNROLL for (int i = 0; i < T * V; ++i) totals[i] = load(place(i));
    for (const Inputs* end = x + blocks * T; x < end; x += kPerStored * T) {
      UNROLL_BLOCKS for (int block = 0; block < kPerStored; ++block) {
        const Inputs* const own = x + block * T;
        UNROLL for (int sub = 0; sub < S::kSubs; ++sub) {
          I32 sum[T * V];
          UNROLL for (int i = 0; i < T * V; ++i) sum[i] = splat(own[i / V].start[sub]);
          UNROLL for (int k = sub * S::kSub; k < (sub + 1) * S::kSub; k += 4) {
            UNROLL for (int i = 0; i < 2 * kPrefetches; ++i) {
              if (i * kSteps / (2 * kPrefetches) != k / 4) continue;
              prefetch(ahead[i % 2] + block * kShare + i / 2 * kShare / kPrefetches);
            }
            I32 levels[V];
            UNROLL for (int v = 0; v < V; ++v) levels[v] = operand(lanes(v), block * kBlock + k);
            UNROLL for (int i = 0; i < T * V; ++i) {
              sum[i] = dot<kArithmetic>(sum[i], levels[i % V], S::four_inputs(own[i / V], k));
            }
          }
          UNROLL for (int v = 0; v < V; ++v) {
            const F32 scale = D::scale(lanes(v), block * S::kSubs + sub);
            const F32 minimum = centred_minimum(lanes(v), block * S::kSubs + sub, scale);
            UNROLL for (int i = v; i < T * V; i += V) {
              totals[i] = S::add_sub_block(totals[i], sum[i], scale, minimum, own[i / V], sub);
            }
          }
        }
        reload();
      }
      UNROLL for (int p = 0; p < P; ++p) stored[p] += kStoredBytes;
      UNROLL for (uintptr_t& each : ahead) each += kPerStored * kShare;
    }
    UNROLL for (int i = 0; i < T * V; ++i) store(place(i), totals[i]);
  }

  static void add_products(const Product& product, float* sums) {
    if (product.tokens > kStoredTokens) {
      return multiply_tokens<S>(product, unpack, panel_bytes(kUnpackedBlocks), sums);
    }
    with_constant<kStoredTokens>(product.tokens, [&](auto n) {
      constexpr int T = decltype(n)::value;
      for (int block = 0; block < product.blocks; block += kUnpackedBlocks) {
        for (int column = 0; column < kSumsStride; column += kTileColumns) {
          multiply_stored<T>(product.panels, column, panel_bytes(block),
                             least(kUnpackedBlocks, product.blocks - block),
                             static_cast<const Inputs*>(product.inputs) + block * T, sums);
        }
      }
    });
  }
};

}  // namespace
}  // namespace foredraft
