// Between torch's data types and ours.
#pragma once

#include <keel/binding.h>

#include "common/bytes.h"

namespace torchkeel {

inline keel::ScalarType scalar_type(DType dtype) {
#define TK_ROW(name, Storage, Sum, theirs) \
  case DType::name:                        \
    return keel::ScalarType::theirs;
  switch (dtype) { TK_DTYPES(TK_ROW) }
#undef TK_ROW
  __builtin_unreachable();
}

inline ByteType byte_type_of(const keel::Tensor& tensor) {
  const keel::ScalarType type = tensor.scalar_type();
  return type == keel::ScalarType::Float8_e4m3fn ? ByteType::kE4m3
         : type == keel::ScalarType::Float8_e5m2 ? ByteType::kE5m2
         : type == keel::ScalarType::Char        ? ByteType::kInt8
                                                 : ByteType::kNone;
}

inline DType dtype_of(const keel::Call& call, const char* name, const keel::Tensor& tensor) {
  const keel::ScalarType found = tensor.scalar_type();
#define TK_ROW(ours, Storage, Sum, theirs) \
  if (found == keel::ScalarType::theirs) return DType::ours;
  TK_DTYPES(TK_ROW)
#undef TK_ROW
  keel::fail(keel::kUnsupported, call.op(), ": ", name,
             " must be float16, bfloat16, float32 or float64, found ", keel::describe(found),
             ". Convert it with .to().");
}

}  // namespace torchkeel
