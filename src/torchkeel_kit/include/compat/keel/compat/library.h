// TORCH_LIBRARY and torch::RegisterOperators.
#pragma once

#include <keel/compat/context.h>
#include <keel/compat/function.h>
#include <torch/headeronly/core/enum_tag.h>

namespace c10 {

// clang-format off
#define KEEL_COMPAT_DISPATCH_KEYS(_) \
  _(ADInplaceOrView) \
  _(AutocastCPU) \
  _(AutocastCUDA) \
  _(AutocastXPU) \
  _(Autograd) \
  _(AutogradCPU) \
  _(AutogradCUDA) \
  _(AutogradXPU) \
  _(BackendSelect) \
  _(CPU) \
  _(CUDA) \
  _(CompositeExplicitAutograd) \
  _(CompositeExplicitAutogradNonFunctional) \
  _(CompositeImplicitAutograd) \
  _(Functionalize) \
  _(HIP) \
  _(MPS) \
  _(Meta) \
  _(PrivateUse1) \
  _(QuantizedCPU) \
  _(QuantizedCUDA) \
  _(SparseCPU) \
  _(SparseCUDA) \
  _(SparseCsrCPU) \
  _(SparseCsrCUDA) \
  _(XPU)
// clang-format on
#define KEEL_COMPAT_MEMBER(name) name,

enum class DispatchKey {
  KEEL_COMPAT_DISPATCH_KEYS(KEEL_COMPAT_MEMBER) Autocast = AutocastCUDA,
  CatchAll = CompositeImplicitAutograd
};

#undef KEEL_COMPAT_MEMBER

const char* toString(DispatchKey key);

namespace impl {
struct ExcludeDispatchKeyGuard : keel::compat::Within {
  explicit ExcludeDispatchKeyGuard(DispatchKey key);
};
}  // namespace impl

}  // namespace c10

namespace at {

namespace autocast {
template <class T>
T cached_cast(ScalarType type, T value, DeviceType device = kCUDA) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (value.defined() && value.is_floating_point() && value.scalar_type() != kDouble &&
        value.device().type() == device) {
      return value.to(type);
    }
  } else if constexpr (std::is_same_v<T, optional<Tensor>>) {
    if (value) return cached_cast(type, *value, device);
  }
  return value;
}
}  // namespace autocast

}  // namespace at

namespace torch {

// A kernel. It is called through the stable ABI if that carries its types, and else from Python.
class CppFunction {
 public:
  template <class F, std::enable_if_t<!std::is_same_v<F, CppFunction>, int> = 0>
  CppFunction(F function) {
    bind(std::move(function), keel::compat::kSignature<F>);
  }

  std::string (*signature)();
  size_t arguments;
  std::function<void(StableIValue*)> boxed;
  std::function<pybind11::object()> in_python;
  optional<DispatchKey> key;

 private:
  template <class F, class R, class... A>
  void bind(F function, R (*)(A...)) {
    using namespace keel::compat;
    using Result = Results<std::decay_t<R>>;
    signature = [] { return "(" + numbered<A...>() + ") -> " + Result::schema(); };
    arguments = sizeof...(A);
    if constexpr ((Result::kCrosses && ... && Stable<Owned<A>>::kCrosses)) {
      boxed = [function](StableIValue* stack) mutable {
        [[maybe_unused]] StableIValue* next = stack;
        std::tuple<Owned<A>...> held{Stable<Owned<A>>::unbox(*next++)...};
        auto run = [&](Owned<A>&... value) -> R { return function(pass<A>(value)...); };
        if constexpr (std::is_void_v<R>) {
          std::apply(run, held);
        } else {
          Result::box(std::apply(run, held), stack);
        }
      };
    } else {
      in_python = [function]() -> py::object {
        return py::cpp_function(function, py::call_guard<py::gil_scoped_release>());
      };
    }
  }
};

template <class F>
CppFunction dispatch(DispatchKey key, F function) {
  CppFunction kernel(std::move(function));
  kernel.key = key;
  return kernel;
}

DispatchKey dispatch_key_of(DeviceType device);

template <class F>
CppFunction dispatch(DeviceType device, F function) {
  return dispatch(dispatch_key_of(device), std::move(function));
}

inline std::string schema(std::string text) { return text; }

class Library {
 public:
  explicit Library(std::string space, DispatchKey key = DispatchKey::CatchAll)
      : space_(std::move(space)), key_(key) {}

  Library& def(const std::string& schema, const std::vector<Tag>& tags = {});
  // With a name alone, the schema is that of the kernel's C++ signature.
  template <class F, std::enable_if_t<!std::is_same_v<F, std::vector<Tag>>, int> = 0>
  Library& def(const std::string& schema, F kernel, const std::vector<Tag>& tags = {}) {
    return def_with(schema, CppFunction(std::move(kernel)), tags, false);
  }
  Library& impl(const std::string& name, CppFunction kernel);
  template <class Key, class F>
  Library& impl(const std::string& name, Key key, F kernel) {
    return impl(name, dispatch(key, std::move(kernel)));
  }
  // It only words the error for a fake kernel that is missing.
  Library& set_python_module(const char*, const char* = "") { return *this; }
  Library& impl_abstract_pystub(const char*, const char* = "") { return *this; }

 private:
  friend class RegisterOperators;
  void define(const std::string& schema, const std::vector<Tag>& tags, bool may_write);
  Library& def_with(const std::string& schema, CppFunction kernel, const std::vector<Tag>& tags,
                    bool may_write);

  std::string space_;
  DispatchKey key_;
};

class RegisterOperators {
 public:
  RegisterOperators() = default;
  RegisterOperators(const std::string& schema, CppFunction kernel) {
    op(schema, std::move(kernel));
  }
  RegisterOperators& op(const std::string& schema, CppFunction kernel) {
    Library(schema.substr(0, schema.find("::"))).def_with(schema, std::move(kernel), {}, true);
    return *this;
  }
};

}  // namespace torch

namespace c10 {
using torch::RegisterOperators;
}

#define KEEL_COMPAT_LIBRARY(space, key, variable, fill)                  \
  static void fill(::torch::Library&);                                   \
  [[maybe_unused]] static const bool C10_CONCATENATE(fill, _done) = [] { \
    ::torch::Library library(#space, ::c10::DispatchKey::key);           \
    return fill(library), true;                                          \
  }();                                                                   \
  static void fill([[maybe_unused]] ::torch::Library& variable)
#define TORCH_LIBRARY_IMPL(space, key, variable) \
  KEEL_COMPAT_LIBRARY(space, key, variable, C10_CONCATENATE(keel_compat_library_, __COUNTER__))
#define TORCH_LIBRARY(space, variable) TORCH_LIBRARY_IMPL(space, CatchAll, variable)
#define TORCH_LIBRARY_FRAGMENT(space, variable) TORCH_LIBRARY(space, variable)
#define TORCH_FN(...) __VA_ARGS__
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema
