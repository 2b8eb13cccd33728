// Integer helpers for host and device code.
#pragma once

#include "common/dtype.h"

namespace torchkeel {

template <class A, class B>
TK_INLINE constexpr auto lesser(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
TK_INLINE constexpr auto greater(A a, B b) {
  return a < b ? b : a;
}

template <class A, class B, class C>
TK_INLINE constexpr auto clamped(A value, B low, C high) {
  return lesser(greater(value, low), high);
}

template <class A, class B>
TK_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
TK_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

}  // namespace torchkeel
