// The AT_DISPATCH macros.
#pragma once

#include <keel/compat/tensor.h>
#include <torch/headeronly/core/Dispatch_v2.h>

namespace detail {
inline c10::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) {
  return type.scalarType();
}
}  // namespace detail

#define AT_PRIVATE_CASE_TYPE_USING_HINT(type, name, ...) \
  THO_PRIVATE_CASE_TYPE_USING_HINT(type, name, __VA_ARGS__)
#define AT_DISPATCH_CASE(type, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(type, scalar_t, __VA_ARGS__)
#define AT_DISPATCH_SWITCH(type, name, ...) \
  THO_DISPATCH_SWITCH_TMPL(THO_EMPTY, TORCH_CHECK_NOT_IMPLEMENTED, type, name, __VA_ARGS__)
#define AT_DISPATCH_V2(type, name, body, ...) \
  THO_DISPATCH_V2_TMPL(AT_DISPATCH_SWITCH, AT_DISPATCH_CASE, type, name, AT_WRAP(body), __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(type, name, ...)                                      \
  AT_DISPATCH_SWITCH(type, name,                                                      \
                     AT_PRIVATE_CASE_TYPE_USING_HINT(c10::kInt, index_t, __VA_ARGS__) \
                         AT_PRIVATE_CASE_TYPE_USING_HINT(c10::kLong, index_t, __VA_ARGS__))

// One for each group of types, with up to eight more.
#include <keel/generated/dispatch.inc>
