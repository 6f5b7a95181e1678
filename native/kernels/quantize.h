// Conversion of weights and inputs to integers.
//
// A few inputs of a layer are far larger than the rest, and would ruin a block's scale. So weights
// are multiplied, and inputs divided, by each input's emphasis; then both are turned by a Hadamard
// matrix, which spreads what remains of an outlier over its block. Neither step alters a product.
#pragma once

#include "dot.h"
#include "matmul.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kBlockVectors = kBlock / kWidth;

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
INLINE void hadamard(F32 (&x)[kBlockVectors]) {
  UNROLL for (int i = 0; i < kBlockVectors; ++i) x[i] = lane_butterflies(x[i]);
  butterflies(x);
}

INLINE F32 reciprocal(F32 x) { return select(absolute(x) > 1e-30f, 1.0f / x, F32{}); }

// The largest weight maps to -8 or a little past it: whichever leaves the least squared error.
INLINE F32 int4_scale(const F32 (&w)[kBlock], F32 extreme) {
  constexpr int kTries = 4;
  constexpr float kReach[kTries] = {-7.6f, -8.1f, -8.6f, -9.2f};
  const F32 unit = reciprocal(extreme);
  F32 agreement[kTries] = {}, energy[kTries] = {};
  for (int k = 0; k < kBlock; ++k) {
    const F32 x = w[k] * unit;
    UNROLL for (int t = 0; t < kTries; ++t) {
      const F32 level = nearest(clamp(x * kReach[t], -8.0f, 7.0f));
      agreement[t] = fma(level, x, agreement[t]);
      energy[t] = fma(level, level, energy[t]);
    }
  }
  F32 scale = {}, explained = {};
  UNROLL for (int t = 0; t < kTries; ++t) {
    const F32 fitted = agreement[t] * reciprocal(energy[t]);
    scale = select(fitted * agreement[t] > explained, fitted, scale);
    explained = larger(fitted * agreement[t], explained);
  }
  return scale * extreme;
}

template <Format F>
void quantize_block(F32 (&w)[kBlock], char* panel, int block, int part) {
  constexpr bool kNibbles = F == Format::int4;
  constexpr int kPerLine = 32 / bits_of(F);
  F32 low = {}, high = {};
  for (int k = 0; k < kBlock; ++k) low = smaller(w[k], low), high = larger(w[k], high);
  // Scales are kept as bf16. For int8 they round up, so that no weight is clipped.
  const F32 scale = kNibbles
                        ? high_bf16((U32)int4_scale(w, select(high > -low, high, low)) + 0x8000u)
                        : high_bf16((U32)(larger(high, -low) / 127.0f) + 0xffffu);
  char* scales = panel + scales_offset(F, block) + part * kWidth * 4;
  // The last term passes on a NaN or an infinity, which the transform has spread to every weight.
  const U32 kept = (U32)(scale / float(kBlock) + w[0] * 0.0f) & 0xffff0000u;
  store(scales, block % 2 ? (load<U32>(scales) & 0xffffu) | kept : kept >> 16);

  const F32 unit = reciprocal(scale);
  char* line = panel + block_offset(F, block) + part * kWidth * 4;
  for (int k = 0; k < kBlock; k += kPerLine, line += kLine) {
    U32 word = {};
    UNROLL for (int i = 0; i < kPerLine; ++i) {
      const F32 level =
          clamp(w[k + i] * unit, kNibbles ? -8.0f : -127.0f, kNibbles ? 7.0f : 127.0f);
      word |= ((U32)(to_int(level) + weight_offset(F)) & 0xffu) << (i % 4 * 8 + i / 4 * 4);
    }
    store(line, word);
  }
}

template <Format F>
INLINE void load_block(const char* panel, int block, int part, F32 (&w)[kBlock]) {
  const char* at = panel + block_offset(F, block);
  if constexpr (is_quantized(F)) {
    constexpr int kPerLine = 32 / bits_of(F);
    const F32 scale = load_scales<F>(panel, block, part);
    for (int k = 0; k < kBlock; ++k) {
      const U32 word = load<U32>(at + k / kPerLine * kLine + part * kWidth * 4);
      const U32 code = word >> (k % 4 * 8 + k % kPerLine / 4 * 4) & ((1u << bits_of(F)) - 1);
      w[k] = to_float((I32)((code - uint32_t(weight_offset(F))) << 24) >> 24) * scale;
    }
  } else {
    for (int k = 0; k < kBlock; k += 2) {
      UNROLL for (int i = 0; i < 2; ++i) {
        w[k + i] = load_weights<F>(at + k * block_bytes(F) / kBlock, i, part);
      }
    }
  }
}

void load_block(Format format, const char* panel, int block, int part, F32 (&w)[kBlock]) {
  with_format(format,
              [&](auto f) { load_block<Format(decltype(f)::value)>(panel, block, part, w); });
}

void quantize(Format from, const char* source, const float* emphasis, Format to, char* panel,
              int blocks) {
  const auto finish =
      to == Format::int8 ? quantize_block<Format::int8> : quantize_block<Format::int4>;
  for (int block = 0; block < blocks; ++block) {
    for (int part = 0; part < kParts; ++part) {
      F32 w[kBlock];
      load_block(from, source, block, part, w);
      for (int k = 0; k < kBlock; ++k) w[k] *= emphasis[block * kBlock + k];
      butterflies(w);
      finish(w, panel, block, part);
    }
  }
}

void read_row(Format format, const char* panel, int lane, const float* emphasis, int blocks,
              float* out) {
  for (int block = 0; block < blocks; ++block, out += kBlock) {
    F32 w[kBlock];
    load_block(format, panel, block, lane / kWidth, w);
    for (int k = 0; k < kBlock; ++k) out[k] = w[k][lane % kWidth];
    if (!is_quantized(format)) continue;
    F32 row[kBlockVectors];
    std::memcpy(row, out, sizeof row);
    hadamard(row);
    for (int i = 0; i < kBlockVectors; ++i) {
      store(out + i * kWidth, row[i] / load(emphasis + block * kBlock + i * kWidth));
    }
  }
}

INLINE void quantize_inputs(Format format, F32 (&x)[kBlockVectors], QuantizedInputs& out) {
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  F32 peaks = {}, totals = {};
  UNROLL for (int i = 0; i < kBlockVectors; ++i) peaks = larger(absolute(x[i]), peaks);
  // The last term passes on a NaN, which the transform has spread to every lane.
  out.scale = largest(peaks) / 127.0f + x[0][0] * 0.0f;
  const F32 unit = reciprocal(splat(out.scale));
  UNROLL for (int i = 0; i < kBlockVectors; ++i) {
    const F32 level = nearest(clamp(x[i] * unit, -127.0f, 127.0f));
    totals += level;
    store(out.values + i * kWidth, __builtin_convertvector(to_int(level), Bytes));
  }
  totals += swap_lanes<1>(totals);
  if constexpr (kWidth > 4) totals += swap_lanes<4 % kWidth>(totals);
  if constexpr (kWidth > 8) totals += swap_lanes<8 % kWidth>(totals);
  out.start = dot_start(format, int(totals[0]), int(totals[2]));
}

void prepare(Format format, const float* x, int width, const float* emphasis, int row, int rows,
             void* inputs) {
  for (int k = 0; k < width; k += kBlock) {
    const size_t index = size_t(k / kBlock) * rows + row;
    F32 block[kBlockVectors];
    UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      block[i] = load_some(x + k + i * kWidth, width - k - i * kWidth);
    }
    if (is_quantized(format)) {
      UNROLL for (int i = 0; i < kBlockVectors; ++i) block[i] /= load(emphasis + k + i * kWidth);
      hadamard(block);
      quantize_inputs(format, block, static_cast<QuantizedInputs*>(inputs)[index]);
    } else {
      float* out = static_cast<float*>(inputs) + index * kBlock;
      UNROLL for (int i = 0; i < kBlockVectors; ++i) store(out + i * kWidth, block[i]);
    }
  }
}

}  // namespace
}  // namespace foredraft
