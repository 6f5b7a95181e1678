// The levels of 32 inputs in `Bits` lines, arranged so that few instructions take them apart.
// Level i is a word for each lane, with a byte for each of the inputs 4i to 4i + 3.
#pragma once

#include "../simd.h"

namespace foredraft {
namespace {

// In every byte, `count` bits move from bit `from` to bit `to`, and the others are cleared.
INLINE U32 bits(U32 word, int from, int count, int to = 0) {
  const U32 moved = from >= to ? word >> (from - to) : word << (to - from);
  return moved & ((1u << count) - 1) * 0x01010101u << to;
}

// Consecutive levels share a line for their low two or four bits. An odd bit has a line of its own.
template <int Bits>
struct PackedLevels {
  static constexpr int kLow = Bits / 2 * 2, kPerLine = 8 / kLow;

  static INLINE U32 read(const char* lines, int i) {
    const U32 low = bits(load<U32>(lines + i / kPerLine * kLine), i % kPerLine * kLow, kLow);
    return Bits == kLow ? low : low | bits(load<U32>(lines + kLow * kLine), i, 1, kLow);
  }

  static INLINE void write(const U32 (&levels)[8], char* lines) {
    U32 words[kLow + 1] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      words[i / kPerLine] |= bits(levels[i], 0, kLow, i % kPerLine * kLow);
      words[kLow] |= bits(levels[i], kLow, 1, i);
    }
    UNROLL for (int line = 0; line < Bits; ++line) store(lines + line * kLine, words[line]);
  }
};

// Five lines hold five levels in the low bits of their bytes. The top three bits are chosen so that
// `mixed` gives three more, each with a single mask.
template <>
struct PackedLevels<5> {
  template <class Line>
  static INLINE U32 mixed(Line line, int i) {
    return bits(line(i) >> 5 ^ (i < 2 ? line(3 + i) >> 2 : line(3) >> 4 ^ line(4) >> 3), 0, 5);
  }

  static INLINE U32 read(const char* lines, int i) {
    const auto line = [&](int n) { return load<U32>(lines + n * kLine); };
    return i < 5 ? bits(line(i), 0, 5) : mixed(line, i - 5);
  }

  static INLINE void write(const U32 (&levels)[8], char* lines) {
    U32 words[5] = {levels[0], levels[1], levels[2], levels[3], levels[4]};
    UNROLL for (int i = 0; i < 3; ++i) {
      const U32 missing = levels[5 + i] ^ mixed([&](int n) { return words[n]; }, i);
      words[i] |= bits(missing, 0, 3, 5);
      if (i < 2) {
        words[3 + i] |= bits(missing, 3, 2, 5);
      } else {
        words[3] |= bits(missing, 3, 1, 7);
        words[4] |= bits(missing, 4, 1, 7);
      }
    }
    UNROLL for (int n = 0; n < 5; ++n) store(lines + n * kLine, words[n]);
  }
};

// Likewise, three lines hold three levels, and `fourth` gives one more.
template <>
struct PackedLevels<6> {
  static INLINE U32 fourth(U32 a, U32 b, U32 c) { return bits(a >> 6 ^ b >> 4 ^ c >> 2, 0, 6); }

  static INLINE U32 read(const char* lines, int i) {
    const auto line = [&](int n) { return load<U32>(lines + (i / 4 * 3 + n) * kLine); };
    return i % 4 < 3 ? bits(line(i % 4), 0, 6) : fourth(line(0), line(1), line(2));
  }

  static INLINE void write(const U32 (&levels)[8], char* lines) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const U32* own = levels + 4 * half;
      const U32 missing = own[3] ^ fourth(own[0], own[1], own[2]);
      UNROLL for (int n = 0; n < 3; ++n) {
        store(lines + (half * 3 + n) * kLine, own[n] | bits(missing, 2 * n, 2, 6));
      }
    }
  }
};

}  // namespace
}  // namespace foredraft
