// A call of one of torch's operators.
//
// It goes through the stable ABI where that can carry it. A Scalar, a generator, or a schema that
// has changed since the port was built, sends it through torch.ops instead. So does a call that
// failed, which then raises torch's own exception.
#pragma once

#include <keel/compat/torch_values.h>

namespace keel::compat {

// An argument, which must outlive the call.
struct Operand {
  template <class T>
  Operand(const T& value)
      : value(&value),
        box(crosses(value)
                ? +[](const void* v) { return Stable<T>::box(*static_cast<const T*>(v)); }
                : nullptr),
        cast(+[](const void* v) { return Python<T>::cast(*static_cast<const T*>(v)); }) {}

  template <class T>
  static bool crosses(const T& value) {
    if constexpr (Is<T, std::optional>::value) return Stable<T>::kCrosses || !value;
    return Stable<T>::kCrosses;
  }

  const void* value;
  StableIValue (*box)(const void*);
  py::object (*cast)(const void*);
};

// Keeps __torch_function__ out of calls that C++ would have made without Python.
class BelowPython {
 public:
  BelowPython();
  ~BelowPython();

 private:
  Gil gil_;
  py::object guard_;
};

// Such as torch.ops.aten.add.Tensor.
py::object find_operator(const std::string& name, const std::string& overload);

class Operator {
 public:
  constexpr explicit Operator(const char* schema) : schema_(schema) {}

  template <class R>
  R call(std::initializer_list<Operand> operands) {
    // torch pairs several results with their types in reverse.
    if constexpr (Results<R>::kCrosses && Results<R>::kAlike) {
      StableIValue stack[kMostOperands];
      if (call_stable(operands, stack)) return Results<R>::unbox(stack);
    }
    Gil gil;
    py::object result = call_python(operands);
    if constexpr (!std::is_void_v<R>) {
      if constexpr (std::is_same_v<R, at::Tensor>) {
        if (result.is_none()) return {};
      }
      return from_python<R>(result);
    }
  }

 private:
  static constexpr size_t kMostOperands = 64;
  struct Found;
  const Found& found();
  bool call_stable(std::initializer_list<Operand> operands, StableIValue* stack);
  py::object call_python(std::initializer_list<Operand> operands);

  const char* schema_;
  std::atomic<const Found*> found_{nullptr};
};

// A number as a tensor of no dimensions, unless it is a bool or complex.
std::optional<at::Tensor> as_tensor(const c10::Scalar& number);

// The same, only where it would not change the type of its result with `other`.
inline std::optional<at::Tensor> as_operand(const at::Tensor& other, const c10::Scalar& number) {
  const bool keeps = other.is_floating_point() ||
                     (number.isIntegral() && c10::isIntegralType(other.scalar_type()));
  return keeps && other.dim() > 0 && other.layout() == c10::kStrided ? as_tensor(number)
                                                                     : std::nullopt;
}

inline at::Tensor with_options(at::Tensor made, const c10::TensorOptions& options) {
  if (options.requires_grad()) made.requires_grad_(true);
  return made;
}

inline std::optional<c10::MemoryFormat> format_of(const c10::TensorOptions& options,
                                                  std::optional<c10::MemoryFormat> given) {
  return options.memory_format_opt() ? options.memory_format_opt() : given;
}

}  // namespace keel::compat

namespace c10 {

template <class Signature>
class TypedOperatorHandle;

template <class R, class... A>
class TypedOperatorHandle<R(A...)> {
 public:
  explicit TypedOperatorHandle(keel::compat::Operator* found) : found_(found) {}
  R call(A... arguments) const { return found_->call<R>({arguments...}); }

 private:
  keel::compat::Operator* found_;
};

struct OperatorHandle {
  template <class Signature>
  TypedOperatorHandle<Signature> typed() const {
    return TypedOperatorHandle<Signature>(found);
  }
  keel::compat::Operator* found;
};

struct Dispatcher {
  static Dispatcher singleton() { return {}; }
  static OperatorHandle findSchemaOrThrow(const char* name, const char* overload);
};

}  // namespace c10
