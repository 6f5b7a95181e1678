// The weight formats. The core and Python know them only through this table.
#pragma once

#include <type_traits>
#include <utility>

// clang-format off
#include "floats.h"
#include "rotated.h"
#include "gguf.h"
#include "bf16_dot.h"
// clang-format on

namespace foredraft {
namespace {

constexpr int kFormatCount = __COUNTER__ - kFirstRegistration;

struct FormatTable {
  FormatKernels entries[kFormatCount];
};

template <int Count = kFormatCount>
constexpr FormatTable format_table() {
  FormatTable table{};
  if constexpr (Count > 1) table = format_table<Count - 1>();
  table.entries[Count - 1] = kernels_of<Registered<Count - 1>>();
  return table;
}

constexpr FormatTable kFormats = format_table();

static_assert(Registered<int(Format::f32)>::kType == FloatType::f32 &&
              Registered<int(Format::f16)>::kType == FloatType::f16 &&
              Registered<int(Format::int8)>::kArithmetic == Arithmetic::bytes);

}  // namespace

// An extended kernel set is this one with a few more instructions, which only a format's `Extended`
// uses, in assembly. So the two sets share all other code. FOREDRAFT_EXTENSION is its name.
#ifdef FOREDRAFT_EXTENSION
namespace {

template <class F>
constexpr FormatKernels extended_kernels_of() {
  if constexpr (std::is_void_v<typename F::Extended>) {
    return kernels_of<F>();
  } else {
    return kernels_of<typename F::Extended>();
  }
}

template <int... Index>
constexpr FormatTable extended_table(std::integer_sequence<int, Index...>) {
  return {{extended_kernels_of<Registered<Index>>()...}};
}

constexpr FormatTable kExtended = extended_table(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace

namespace extension {
extern const FormatKernels* const FOREDRAFT_EXTENSION;
const FormatKernels* const FOREDRAFT_EXTENSION = kExtended.entries;
}  // namespace extension
#endif

}  // namespace foredraft
