// int8 and int4, which are quantized at load: blocks of 64 inputs with one scale, after a rotation.
//
// A few inputs of a layer are far larger than the rest, and would ruin a block's scale. So weights
// are multiplied, and inputs divided, by a per-channel activation scale; then both are rotated by a
// Hadamard matrix, which spreads what remains of an outlier over its block. Products are unchanged.
#pragma once

#include "../amx.h"
#include "../i8mm.h"
#include "format.h"

namespace foredraft {
namespace {

constexpr int kRotatedBlock = 64, kRotatedVectors = kRotatedBlock / kWidth;

template <int N>
INLINE void butterflies(F32 (&x)[N]) {
  UNROLL for (int distance = 1; distance < N; distance *= 2) {
    UNROLL for (int pair = 0; pair < N / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const F32 a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

template <int Distance = 1>
INLINE F32 lane_butterflies(F32 x) {
  if constexpr (Distance == kWidth) {
    return x;
  } else {
    F32 signs;
    UNROLL for (int i = 0; i < kWidth; ++i) signs[i] = i & Distance ? -1.0f : 1.0f;
    return lane_butterflies<Distance * 2>(fma(x, signs, swap_lanes<Distance>(x)));
  }
}

// The Hadamard transform of one block. Applied twice, it multiplies by 64.
INLINE void hadamard(F32 (&x)[kRotatedVectors]) {
  UNROLL for (int i = 0; i < kRotatedVectors; ++i) x[i] = lane_butterflies(x[i]);
  butterflies(x);
}

// One vector of lanes of a wide block. Its rotation takes long to compile, so there is one copy.
NOINLINE void scale_and_rotate(const float* wide, const float* channel_scales,
                               F32 (&w)[kRotatedBlock]) {
  for (int k = 0; k < kRotatedBlock; ++k) w[k] = load(wide + k * kLanes) * channel_scales[k];
  butterflies(w);
}

// Levels run from -Offset to Offset - 1. The largest weight maps to one of the values in `reach`:
// whichever leaves the least squared error. The scale is rounded to bf16.
template <int Offset, int Tries>
INLINE F32 fitted_scale(const F32 (&w)[kRotatedBlock], const float (&reach)[Tries]) {
  F32 low = {}, high = {};
  for (int k = 0; k < kRotatedBlock; ++k) low = smaller(w[k], low), high = larger(w[k], high);
  const F32 extreme = select(high > -low, high, low);
  const F32 unit = reciprocal(extreme);
  F32 agreement[Tries] = {}, energy[Tries] = {};
  for (int k = 0; k < kRotatedBlock; ++k) {
    const F32 x = w[k] * unit;
    UNROLL for (int t = 0; t < Tries; ++t) {
      const F32 level = nearest(clamp(x * reach[t], -Offset, Offset - 1));
      agreement[t] = fma(level, x, agreement[t]);
      energy[t] = fma(level, level, energy[t]);
    }
  }
  F32 scale = {}, explained = {};
  UNROLL for (int t = 0; t < Tries; ++t) {
    const F32 fitted = agreement[t] * reciprocal(energy[t]);
    scale = select(fitted * agreement[t] > explained, fitted, scale);
    explained = larger(fitted * agreement[t], explained);
  }
  return high_bf16((U32)(scale * extreme) + 0x8000u);
}

// The scale that maps the largest weight to 127, rounded up to bf16 so that no weight is clipped.
INLINE F32 int8_scale(const F32 (&w)[kRotatedBlock]) {
  F32 peak = {};
  for (int k = 0; k < kRotatedBlock; ++k) peak = larger(absolute(w[k]), peak);
  return high_bf16((U32)(peak / 127.0f) + 0xffffu);
}

// The bits of the scale that also undoes the transform's factor, as bf16 in the high half. The last
// term passes on a NaN or an infinity, which the transform has spread to every weight.
INLINE U32 stored_scale(F32 scale, const F32 (&w)[kRotatedBlock]) {
  return (U32)(scale / float(kRotatedBlock) + w[0] * 0.0f) & 0xffff0000u;
}

// The transform spreads any NaN to every lane.
INLINE void rotate_inputs(F32 (&x)[kRotatedVectors], const float* channel_scales) {
  UNROLL for (int i = 0; i < kRotatedVectors; ++i) x[i] /= load(channel_scales + i * kWidth);
  hadamard(x);
}

NOINLINE void restore_rotated(float* row, const float* channel_scales, int first) {
  F32 x[kRotatedVectors];
  std::memcpy(x, row, sizeof x);
  hadamard(x);
  for (int i = 0; i < kRotatedVectors; ++i) {
    store(row + i * kWidth, x[i] / load(channel_scales + first + i * kWidth));
  }
}

#ifdef DOT_I8MM
template <int Bits>
struct RotatedI8mm;
#else
template <int Bits>
using RotatedI8mm = void;
#endif
#ifdef FOREDRAFT_AMX
template <int Bits>
struct RotatedAmx;
#else
template <int Bits>
using RotatedAmx = void;
#endif

// A panel has, for each two blocks, their scales as bf16 [lane][2] and then their weights:
//
//   int8   [input / 4][lane][4]
//   int4   [input / 8][lane][4], with inputs 8n + i and 8n + 4 + i as low and high nibbles
template <int Bits>
struct Rotated : FormatDefaults {
  using Extended = RotatedI8mm<Bits>;
  using WithAmx = RotatedAmx<Bits>;
  static constexpr bool kNibbles = Bits == 4;
  static constexpr const char* kName = kNibbles ? "int4" : "int8";
  static constexpr Arithmetic kArithmetic = kNibbles ? Arithmetic::nibbles : Arithmetic::bytes;
  static constexpr int kOffset = kNibbles ? 8 : kByteOffset;  // On each stored weight.
  static constexpr int kBlock = kRotatedBlock, kPerLine = 32 / Bits;
  static constexpr size_t kWeightBytes = kLanes * kBlock * Bits / 8;  // Of a block.
  static constexpr int kChunkBlocks = kChunkBytes / kWeightBytes;
  static constexpr int kBlockPrefetches = kWeightBytes / kLine + 1;

  struct Inputs {
    int8_t values[kBlock];
    float scale;
    int32_t start;  // Where the integer sum starts, to cancel the offset in the stored weights.
  };

  static constexpr size_t panel_bytes(int blocks) {
    return blocks * kWeightBytes + divide_up(blocks, 2) * kLine;
  }
  static constexpr size_t scales_offset(int block) { return panel_bytes(block & ~1); }
  static constexpr size_t weights_offset(int block) {
    return panel_bytes(block + 1) - kWeightBytes;
  }

  static INLINE F32 load_scales(const char* panel, int block, int part) {
    const U32 pair = load<U32>(panel + scales_offset(block) + part * kWidth * 4);
    return high_bf16(pair << (block % 2 ? 0 : 16));
  }

  static INLINE I32 load_levels(const char* line, int half, int part) {
    const U32 bytes = load<U32>(line + part * kWidth * 4);
    return (I32)(kNibbles ? bytes >> 4 * half & 0x0f0f0f0fu : bytes);
  }

  static void quantize(const float* wide, const float* channel_scales, int blocks, char* panel) {
    for (int block = 0; block < blocks; ++block) {
      for (int part = 0; part < kParts; ++part) {
        F32 w[kBlock];
        scale_and_rotate(wide + size_t(block) * kBlock * kLanes + part * kWidth,
                         channel_scales + block * kBlock, w);
        quantize_block(w, panel, block, part);
      }
    }
  }

  static void quantize_block(F32 (&w)[kBlock], char* panel, int block, int part) {
    constexpr float kReach[] = {-7.6f, -8.1f, -8.6f, -9.2f};
    const F32 scale = kNibbles ? fitted_scale<8>(w, kReach) : int8_scale(w);
    char* scales = panel + scales_offset(block) + part * kWidth * 4;
    const U32 kept = stored_scale(scale, w);
    store(scales, block % 2 ? (load<U32>(scales) & 0xffffu) | kept : kept >> 16);

    const F32 unit = reciprocal(scale);
    char* line = panel + weights_offset(block) + part * kWidth * 4;
    for (int k = 0; k < kBlock; k += kPerLine, line += kLine) {
      U32 word = {};
      UNROLL for (int i = 0; i < kPerLine; ++i) {
        const F32 level =
            clamp(w[k + i] * unit, kNibbles ? -8.0f : -127.0f, kNibbles ? 7.0f : 127.0f);
        word |= ((U32)(to_int(level) + kOffset) & 0xffu) << (i % 4 * 8 + i / 4 * 4);
      }
      store(line, word);
    }
  }

  static void widen(const char* panel, int first, int end, float* wide) {
    for (int block = first; block < end; ++block, wide += kBlock * kLanes) {
      for (int part = 0; part < kParts; ++part) {
        const char* lines = panel + weights_offset(block) + part * kWidth * 4;
        const F32 scale = load_scales(panel, block, part);
        for (int k = 0; k < kBlock; ++k) {
          const U32 word = load<U32>(lines + k / kPerLine * kLine);
          const U32 code = word >> (k % 4 * 8 + k % kPerLine / 4 * 4) & ((1u << Bits) - 1);
          const I32 level = (I32)((code - uint32_t(kOffset)) << 24) >> 24;
          store(wide + k * kLanes + part * kWidth, to_float(level) * scale);
        }
      }
    }
  }

  static constexpr auto restore = restore_rotated;

  static INLINE void prepare(F32 (&x)[kRotatedVectors], const float* channel_scales, int first,
                             Inputs& out) {
    rotate_inputs(x, channel_scales + first);
    out.scale = round_to_bytes(x, x[0][0] * 0.0f, out.values);
    out.start = dot_start(kArithmetic, kOffset, totals_of<kRotatedVectors>(x));
  }

  static void add_products(const Product& product, float* sums) {
    add_tiles<Rotated>(product, sums);
  }

  template <int T, int P>
  static NOINLINE void multiply_tile(const Tile& given) {
    constexpr int V = P * kParts, kHalves = kNibbles ? 2 : 1;
    const Tile tile = given;
    size_t ahead = tile.prefetch_from;
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      const Inputs* x = inputs_of<Inputs>(tile, block);
      I32 sums[T][V];
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int v = 0; v < V; ++v) sums[t][v] = splat(x[t].start);
      }
      prefetch_line<P>(tile, ahead);
      size_t at = weights_offset(block);
      NO_UNROLL for (int k = 0; k < kBlock; k += 4 * kHalves, at += kLine) {
        prefetch_line<P>(tile, ahead);
        UNROLL for (int half = 0; half < kHalves; ++half) {
          I32 weights[V];
          UNROLL for (int v = 0; v < V; ++v) {
            weights[v] = load_levels(tile.panels[v / kParts] + at, half, v % kParts);
          }
          UNROLL for (int t = 0; t < T; ++t) {
            const I32 inputs = splat(load<int32_t>(x[t].values + k + 4 * half));
            UNROLL for (int v = 0; v < V; ++v) {
              sums[t][v] = dot<kArithmetic>(sums[t][v], weights[v], inputs);
            }
          }
          if constexpr (kAccumulators <= 12) reload();
        }
      }
      reload();  // The totals stay in memory: the integer sums need the registers.
      add_block(tile.panels, block, x, sums, tile.sums);
    }
  }

  template <int T, int V>
  static INLINE void add_block(const char* const* panels, int block, const Inputs* x,
                               const I32 (&sums)[T][V], float* totals) {
    F32 scales[V];
    UNROLL for (int v = 0; v < V; ++v) scales[v] =
        load_scales(panels[v / kParts], block, v % kParts);
    UNROLL for (int t = 0; t < T; ++t) {
      const F32 input_scale = splat(x[t].scale);
      UNROLL for (int v = 0; v < V; ++v) {
        float* total = totals + t * kSumsStride + v * kWidth;
        const F32 sum = to_float(dot_finish<kArithmetic>(sums[t][v]));
        store(total, fma(sum * scales[v], input_scale, load(total)));
      }
    }
  }
};

#ifdef DOT_I8MM
// From two whole tiles on, each block's levels are rearranged once, and multiplied with i8mm.
template <int Bits>
struct RotatedI8mm : Rotated<Bits> {
  using F = Rotated<Bits>;
  static constexpr int kTokens = 4, kSteps = kRotatedBlock / 4;

  static void add_products(const Product& product, float* sums) {
    const int tiles = product.tokens / kTokens, rest = product.tokens % kTokens;
    if (tiles < 2) return F::add_products(product, sums);
    const auto* inputs = static_cast<const typename F::Inputs*>(product.inputs);
    for (int block = 0; block < product.blocks; ++block) {
      for (int p = 0; p < 2; ++p) {
        multiply_block(product.panels[p], block, inputs + size_t(block) * product.tokens, tiles,
                       sums + p * kLanes);
      }
      if (!rest) continue;
      const int first = tiles * kTokens;
      const Tile tile{{product.panels[0], product.panels[1]},
                      block,
                      block + 1,
                      inputs + first,
                      product.tokens,
                      sums + first * kSumsStride,
                      F::panel_bytes(block),
                      0};
      with_constant<kTokens - 1>(rest, [&](auto n) { run_tile<F, decltype(n)::value>(tile); });
    }
  }

  static NOINLINE FLATTEN void multiply_block(const char* panel, int block,
                                              const typename F::Inputs* x, int tiles,
                                              float* totals) {
    const char* const lines = panel + F::weights_offset(block);
    UNROLL for (int i = 0; i < F::kBlockPrefetches; ++i) {
      prefetch(uintptr_t(lines) + kPrefetchBytes + i * kLine);
    }
    I32 levels[kParts][kSteps];
    NO_UNROLL for (int part = 0; part < kParts; ++part) {
      I32 own[kSteps];
      UNROLL for (int i = 0; i < kSteps; ++i) {
        own[i] = F::load_levels(lines + 4 * i / F::kPerLine * kLine, i % 2, part);
      }
      pair_rows(own);
      UNROLL for (int i = 0; i < kSteps; ++i) levels[part][i] = own[i];
    }
    keep_in_memory(levels);
    for (; tiles; --tiles, x += kTokens, totals += kTokens * kSumsStride) {
      I32 sums[kTokens][kParts];
      sum_paired<kSteps>(
          sums, 0, [&](int t) { return x[t].start; }, [&](int t) { return x[t].values; },
          [&](int i, int part) { return levels[part][i]; }, [](int) { reload(); });
      F::add_block(&panel, block, x, sums, totals);
    }
  }
};
#endif

#ifdef FOREDRAFT_AMX
// A chunk's levels are unpacked once, and multiplied by groups of 16 tokens.
template <int Bits>
struct RotatedAmx : Rotated<Bits> {
  using F = Rotated<Bits>;
  using typename F::Inputs;
  static constexpr int kLeastTokens = 28;  // Fewer are multiplied as fast without it.
  static constexpr int kBlocks = 8;        // Of a chunk.

  struct Chunk {
    I32 levels[kBlocks][kTileRows];
    F32 scales[kBlocks];
    int blocks;
    uintptr_t ahead;  // Each block of each group prefetches some lines of the next chunk.
    int lines;
  };

  static void add_products(const Product& product, float* sums) {
    const int tokens = product.tokens, groups = divide_up(tokens, kTileRows);
    if (tokens < kLeastTokens) return F::add_products(product, sums);
    shape_tiles(kTileRows, kTileRows);
    Chunk chunk;
    chunk.lines = divide_up(F::kBlockPrefetches, groups);
    for (int first = 0; first < product.blocks; first += kBlocks) {
      const Inputs* const x = static_cast<const Inputs*>(product.inputs) + size_t(first) * tokens;
      chunk.blocks = least(kBlocks, product.blocks - first);
      for (int p = 0; p < 2; ++p) {
        unpack(product.panels[p] + F::panel_bytes(first), chunk);
        chunk.ahead = uintptr_t(product.panels[p]) + F::panel_bytes(first + chunk.blocks);
        for (int done = 0; done < tokens; done += kTileRows) {
          const int t = least(done, tokens - kTileRows);  // The last group overlaps the one before.
          add_group(x + t, tokens, done - t, chunk, sums + t * kSumsStride + p * kLanes);
        }
      }
    }
  }

  static NOINLINE void unpack(const char* stored, Chunk& out) {
    NO_UNROLL for (int block = 0; block < out.blocks; ++block) {
      const char* const lines = stored + F::weights_offset(block);
      out.scales[block] = F::load_scales(stored, block, 0);
      UNROLL for (int i = 0; i < kTileRows; ++i) {
        const I32 levels = F::load_levels(lines + 4 * i / F::kPerLine * kLine, i % 2, 0);
        out.levels[block][i] =
            (I32)_mm512_sub_epi8((__m512i)levels, _mm512_set1_epi8(char(F::kOffset)));
      }
    }
  }

  // While the vector units scale one block's sums, AMX works on the next two blocks.
  static NOINLINE FLATTEN void add_group(const Inputs* x, size_t all_tokens, int skipped,
                                         Chunk& chunk, float* out) {
    const int blocks = chunk.blocks, lines = chunk.lines;
    uintptr_t ahead = chunk.ahead;
    I32 sums[2][kTileRows];
    F32 totals[kTileRows];
    const auto multiply = [&](int block, auto turn) {
      if (block >= blocks) return;
      load_tile<kInputTiles + turn.value>(x[block * all_tokens].values, sizeof(Inputs));
      load_tile<kWeightTiles + turn.value>(chunk.levels[block], kLine);
      multiply_bytes<turn.value, kInputTiles + turn.value, kWeightTiles + turn.value>();
    };
    const auto keep = [&](int block, auto turn) {
      if (block < blocks) store_tile<turn.value>(sums[turn.value], kLine);
    };
    const auto scale = [&](int block, auto turn) {
      NO_UNROLL for (int line = 0; line < lines; ++line, ahead += kLine) prefetch(ahead);
      UNROLL for (int t = 0; t < kTileRows; ++t) {
        const F32 sum = to_float(sums[turn.value][t]) * chunk.scales[block];
        totals[t] = fma(sum, splat(x[block * all_tokens + t].scale), totals[t]);
      }
    };
    constexpr Constant<0> even;
    constexpr Constant<1> odd;
    UNROLL for (int t = 0; t < kTileRows; ++t) totals[t] = load(out + t * kSumsStride);
    multiply(0, even), multiply(1, odd), keep(0, even);
    NO_UNROLL for (int block = 0; block < blocks; block += 2) {
      multiply(block + 2, even), keep(block + 1, odd), scale(block, even);
      if (block + 1 == blocks) break;
      multiply(block + 3, odd), keep(block + 2, even), scale(block + 1, odd);
    }
    UNROLL for (int t = 0; t < kTileRows; ++t) {
      if (t >= skipped) store(out + t * kSumsStride, totals[t]);
    }
    chunk.ahead = ahead;
  }
};
#endif

REGISTER_FORMAT(Rotated<8>);
REGISTER_FORMAT(Rotated<4>);

}  // namespace
}  // namespace foredraft
