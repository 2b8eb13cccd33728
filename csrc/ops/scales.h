// The checks of an operand of 8 bits and its scale, which attention and the grouped products share.
#pragma once

#include <optional>

#include "ops/arguments.h"

namespace torchkeel {

// Checks that there is a scale if the operand is of 8 bits, and only then. Says whether there is.
inline bool check_scale(const Call& call, const char* name, const std::optional<Tensor>& scale,
                        const char* operand, ScalarType type, bool is_of_bytes) {
  KEEL_CHECK(scale || !is_of_bytes, keel::kUnsupported, call.op(), ": ", operand, " is ",
             describe(type), ", so it needs ", name,
             ", the float32 tensor that its elements are multiplied by.");
  if (!scale) return false;
  KEEL_CHECK(is_of_bytes, call.op(), ": ", name, " is for float8_e4m3fn, float8_e5m2 or int8, but ",
             operand, " is ", describe(type), ". Leave it out.");
  call.check_device(name, *scale);
  KEEL_CHECK(scale->scalar_type() == ScalarType::Float, call.op(), ": ", name,
             " must be float32, found ", describe(scale->scalar_type()),
             ". Convert it with .float().");
  return true;
}

}  // namespace torchkeel
