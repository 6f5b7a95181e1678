// The weight formats. The core and Python know them only through this table.
#pragma once

#include <type_traits>
#include <utility>

// clang-format off
#include "floats.h"
#include "rotated.h"
#include "gguf.h"
#include "bf16_dot.h"
#include "int5.h"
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
// or `WithAmx` uses, in assembly. So the sets share all other code. The macros are their names.
namespace {

template <class F, class Variant>
using VariantOr = std::conditional_t<std::is_void_v<Variant>, F, Variant>;
template <class F>
using Extended = VariantOr<F, typename F::Extended>;
template <class F>
using WithAmx = VariantOr<F, typename F::WithAmx>;

template <template <class> class Variant, int... Index>
constexpr FormatTable table_of(std::integer_sequence<int, Index...>) {
  return {{kernels_of<Variant<Registered<Index>>>()...}};
}

template <template <class> class Variant>
constexpr FormatTable kTable = table_of<Variant>(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace

namespace extension {
#ifdef FOREDRAFT_EXTENSION
extern const FormatKernels* const FOREDRAFT_EXTENSION;
const FormatKernels* const FOREDRAFT_EXTENSION = kTable<Extended>.entries;
#endif
#ifdef FOREDRAFT_AMX
extern const FormatKernels* const FOREDRAFT_AMX;
const FormatKernels* const FOREDRAFT_AMX = kTable<WithAmx>.entries;
#endif
}  // namespace extension

}  // namespace foredraft
