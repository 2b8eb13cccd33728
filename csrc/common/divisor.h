// A number that the host knows, and that a kernel divides by.
//
// A GPU has no instruction for that, and takes 25 dependent ones. Those add up in the start of a
// short kernel, so the host finds a multiplier.
#pragma once

#include "common/dtype.h"

namespace torchkeel {

#if defined(KEEL_BACKEND_CPU)
using Divisor = int;
#else
class Divisor {
 public:
  // Nothing may be divided by a `value` below 1.
  Divisor(int value = 0) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    if (value > 0) multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  TK_INLINE operator int() const { return value_; }

  // Both are for a `number` from 0 on.
  template <class Number, class = std::enable_if_t<std::is_same_v<Number, int> > >
  TK_INLINE friend int operator/(Number number, const Divisor& by) {
    return (uint32_t(uint64_t{uint32_t(number)} * by.multiplier_ >> 32) + number) >> by.shift_;
  }

  template <class Number, class = std::enable_if_t<std::is_same_v<Number, int> > >
  TK_INLINE friend int operator%(Number number, const Divisor& by) {
    return number - number / by * by.value_;
  }

 private:
  int value_, shift_ = 0;
  uint32_t multiplier_ = 0;
};
#endif

}  // namespace torchkeel
