// GGUF's quantized types, as blocks.h and super_blocks.h want them described. Each comment lists a
// stored block's fields, with their sizes in bytes.
#pragma once

#include "blocks.h"
#include "super_blocks.h"

namespace foredraft {
namespace {

// The nibbles of inputs k to k + 3, where each run of `run` bytes holds that many inputs in its low
// halves and as many more in its high halves.
INLINE U32 nibbles(const Lanes& lanes, int offset, unsigned k, unsigned run = 16) {
  return bits(lanes.word(offset + k / (2 * run) * run + k % run), k / run % 2 * 4, 4);
}

// The same for pairs of bits, with four times 32 inputs in each run of 32 bytes.
INLINE U32 bit_pairs(const Lanes& lanes, int offset, int k, int to = 0) {
  return bits(lanes.word(offset + k / 128 * 32 + k % 32), k / 32 % 4 * 2, 2, to);
}

// And for single bits, with all 256 inputs in 32 bytes.
INLINE U32 single_bits(const Lanes& lanes, int offset, int k, int to) {
  return bits(lanes.word(offset + k % 32), k / 32, 1, to);
}

struct Described {
  static constexpr int kZero = 0, kCentre = 0;
  static constexpr Arithmetic kArithmetic = Arithmetic::nibbles;
  static constexpr bool kHasMinimum = false;
  static INLINE void reorder(char*) {}
  static INLINE F32 scale(const Lanes& lanes, int) { return lanes.half(0); }
  static INLINE F32 minimum(const Lanes&, int) { return F32{}; }
};

// scale 2, levels 32
struct Q8_0 : Described {
  static constexpr const char* kName = "q8_0";
  static constexpr StoredBlock kStored{32, 34};
  static constexpr Words kWords{2, 34, 2};
  static constexpr Arithmetic kArithmetic = Arithmetic::bytes;
  static INLINE U32 levels(const Lanes& lanes, int k) { return lanes.word(2 + k); }
};

// scale 2, levels 16
struct Q4_0 : Described {
  static constexpr const char* kName = "q4_0";
  static constexpr StoredBlock kStored{32, 18};
  static constexpr Words kWords{2, 18, 2};
  static constexpr int kZero = 8, kCentre = 8;
  static INLINE U32 levels(const Lanes& lanes, int k) { return nibbles(lanes, 2, k); }
};

// scale 2, minimum 2, levels 16
struct Q4_1 : Described {
  static constexpr const char* kName = "q4_1";
  static constexpr StoredBlock kStored{32, 20};
  static constexpr Words kWords{4, 20, 2};
  static constexpr bool kHasMinimum = true;
  static INLINE U32 levels(const Lanes& lanes, int k) { return nibbles(lanes, 4, k); }
  static INLINE F32 minimum(const Lanes& lanes, int) { return lanes.half(2); }
};

// From `Offset` on: fifth bits 4, low bits 16
template <int Offset>
struct FiveBits : Described {
  static constexpr StoredBlock kStored{32, Offset + 20};
  static constexpr Words kWords{Offset, Offset + 20, 2};
  static constexpr int kCentre = 16;

  // The fifth bit of input 4n + i moves to bit n of byte i.
  static INLINE void reorder(char* block) {
    const uint32_t stored = load<uint32_t>(block + Offset);
    uint32_t moved = 0;
    for (int n = 0; n < 8; ++n) moved |= ((stored >> 4 * n & 15) * 0x00204081u & 0x01010101u) << n;
    store(block + Offset, moved);
  }
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return nibbles(lanes, Offset + 4, k) | bits(lanes.word(Offset), k / 4, 1, 4);
  }
};

// scale 2, and five bits
struct Q5_0 : FiveBits<2> {
  static constexpr const char* kName = "q5_0";
  static constexpr int kZero = 16;
};

// scale 2, minimum 2, and five bits
struct Q5_1 : FiveBits<4> {
  static constexpr const char* kName = "q5_1";
  static constexpr bool kHasMinimum = true;
  static INLINE F32 minimum(const Lanes& lanes, int) { return lanes.half(2); }
};

// scales and minimums as nibbles 16, levels 64, the unit of scales 2, the unit of minimums 2
struct Q2_K : Described {
  static constexpr const char* kName = "q2_k";
  static constexpr StoredBlock kStored{256, 84};
  static constexpr Words kWords{0, 80, 2};
  static constexpr int kLevels = 16, kBits = 2, kSub = 16;
  static constexpr bool kHasMinimum = true;
  static INLINE U32 levels(const Lanes& lanes, int k) { return bit_pairs(lanes, 16, k); }
  static INLINE U32 scales(const Lanes& lanes, int sub) { return bits(lanes.word(sub), 0, 4); }
  static INLINE U32 minimums(const Lanes& lanes, int sub) { return bits(lanes.word(sub), 4, 4); }
  static INLINE F32 unit(const Lanes& lanes) { return lanes.half(80); }
  static INLINE F32 minimum_unit(const Lanes& lanes) { return -lanes.half(82); }
};

// third bits 32, low bits 64, the scales' low nibbles 8, their high bit pairs 4, their unit 2
struct Q3_K : Described {
  static constexpr const char* kName = "q3_k";
  static constexpr StoredBlock kStored{256, 110};
  static constexpr Words kWords{0, 108, 2};
  static constexpr int kLevels = 0, kBits = 3, kSub = 16, kZero = 4;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return bit_pairs(lanes, 32, k) | single_bits(lanes, 0, k, 2);
  }
  static INLINE U32 scales(const Lanes& lanes, int sub) {
    const U32 four = nibbles(lanes, 96, sub, 8) | bits(lanes.word(104), sub / 4 * 2, 2, 4);
    return (four + 0x60606060u) ^ 0x80808080u;  // Each byte less 32, with no borrow between them.
  }
  static INLINE F32 unit(const Lanes& lanes) { return lanes.half(108); }
};

// The unit of scales 2, the unit of minimums 2, and 12 bytes with eight of each in six bits. The
// first four have a byte each. The others have a nibble, and the two spare bits of those bytes.
struct SixBitScales : Described {
  static constexpr int kLevels = 16, kSub = 32;
  static constexpr bool kHasMinimum = true;
  static INLINE U32 six_bits(const Lanes& lanes, int sub, int kind) {
    const U32 own = lanes.word(4 + 4 * kind);
    return sub < 4 ? bits(own, 0, 6) : bits(lanes.word(12), 4 * kind, 4) | bits(own, 6, 2, 4);
  }
  static INLINE U32 scales(const Lanes& lanes, int sub) { return six_bits(lanes, sub, 0); }
  static INLINE U32 minimums(const Lanes& lanes, int sub) { return six_bits(lanes, sub, 1); }
  static INLINE F32 unit(const Lanes& lanes) { return lanes.half(0); }
  static INLINE F32 minimum_unit(const Lanes& lanes) { return -lanes.half(2); }
};

// scales 16, levels 128
struct Q4_K : SixBitScales {
  static constexpr const char* kName = "q4_k";
  static constexpr StoredBlock kStored{256, 144};
  static constexpr Words kWords{4, 144, 2};
  static constexpr int kBits = 4;
  static INLINE U32 levels(const Lanes& lanes, int k) { return nibbles(lanes, 16, k, 32); }
};

// scales 16, fifth bits 32, low bits 128
struct Q5_K : SixBitScales {
  static constexpr const char* kName = "q5_k";
  static constexpr StoredBlock kStored{256, 176};
  static constexpr Words kWords{4, 176, 2};
  static constexpr int kBits = 5;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return nibbles(lanes, 48, k, 32) | single_bits(lanes, 16, k, 4);
  }
};

// low bits 128, high bit pairs 64, signed scales 16, their unit 2
struct Q6_K : Described {
  static constexpr const char* kName = "q6_k";
  static constexpr StoredBlock kStored{256, 210};
  static constexpr Words kWords{0, 208, 2};
  static constexpr int kLevels = 0, kBits = 6, kSub = 16, kZero = 32;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return nibbles(lanes, 0, k, 64) | bit_pairs(lanes, 128, k, 4);
  }
  static INLINE U32 scales(const Lanes& lanes, int sub) { return lanes.word(192 + sub); }
  static INLINE F32 unit(const Lanes& lanes) { return lanes.half(208); }
};

alignas(16) constexpr int8_t kNonLinearLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};

// scale 2, indices of levels 16
struct IQ4_NL : Described {
  static constexpr const char* kName = "iq4_nl";
  static constexpr StoredBlock kStored{32, 18};
  static constexpr Words kWords{2, 18, 2};
  static constexpr Arithmetic kArithmetic = Arithmetic::bytes;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return look_up(kNonLinearLevels, nibbles(lanes, 2, k));
  }
};

// the unit of scales 2, their high bit pairs 2, their low nibbles 4, indices of levels 128
struct IQ4_XS : Described {
  static constexpr const char* kName = "iq4_xs";
  static constexpr StoredBlock kStored{256, 136};
  static constexpr Words kWords{4, 136, 2};
  static constexpr Arithmetic kArithmetic = Arithmetic::bytes;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return look_up(kNonLinearLevels, nibbles(lanes, 8, k));
  }
  static INLINE F32 scale(const Lanes& lanes, int sub) {
    const U32 six = (lanes.word(4) >> 4 * sub & 15u) | (lanes.two_bytes(2) >> 2 * sub & 3u) << 4;
    return lanes.half(0) * to_float((I32)six - 32);
  }
};

// Twice the values of a 4-bit float, plus 12.
alignas(16) constexpr int8_t kFloatLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                 12, 11, 10, 9,  8,  6,  4,  0};

// exponent 1, 4-bit floats 16
struct MXFP4 : Described {
  static constexpr const char* kName = "mxfp4";
  static constexpr StoredBlock kStored{32, 17};
  static constexpr Words kWords{1, 17, 1};
  static constexpr int kZero = 12, kCentre = 12;
  static INLINE U32 levels(const Lanes& lanes, int k) {
    return look_up(kFloatLevels, nibbles(lanes, 1, k));
  }
  // 2^(exponent - 128), which is subnormal for the first two.
  static INLINE F32 scale(const Lanes& lanes, int) {
    const U32 exponent = lanes.byte(0);
    return select((I32)exponent < 2, (F32)((exponent + 1) << 21), (F32)((exponent - 1) << 23));
  }
};

REGISTER_FORMAT(Blocks<Q8_0>);
REGISTER_FORMAT(Blocks<Q4_0>);
REGISTER_FORMAT(Blocks<Q4_1>);
REGISTER_FORMAT(Blocks<Q5_0>);
REGISTER_FORMAT(Blocks<Q5_1>);
REGISTER_FORMAT(SuperBlocks<Q2_K>);
REGISTER_FORMAT(SuperBlocks<Q3_K>);
REGISTER_FORMAT(SuperBlocks<Q4_K>);
REGISTER_FORMAT(SuperBlocks<Q5_K>);
REGISTER_FORMAT(SuperBlocks<Q6_K>);
REGISTER_FORMAT(Blocks<IQ4_NL>);
REGISTER_FORMAT(Blocks<IQ4_XS>);
REGISTER_FORMAT(Blocks<MXFP4>);

}  // namespace
}  // namespace foredraft
