// PYBIND11_MODULE, py::class_ and py::enum_.
#pragma once

#include <keel/compat/function.h>

namespace keel::compat {

using Upcasts = std::vector<std::pair<const std::type_info*, void* (*)(void*)>>;

py::object make_class(py::handle scope, const char* name, const std::type_info& type,
                      const Upcasts& bases, bool has_dict);
// What makes a function take the instance that it is called on.
py::object as_method(py::handle function);
void construct(py::handle self, const std::type_info& type, std::shared_ptr<void> held);
void keep_alive(py::handle nurse, py::handle patient);
PyObject* make_module(PyModuleDef& definition, const char* name, void (*fill)(py::handle));

}  // namespace keel::compat

namespace pybind11 {

class module_ : public object {
 public:
  module_(handle value = {}) : object(value) {}
  static module_ import(const char* name);
  module_ def_submodule(const char* name, const char* doc = nullptr);
  void add_object(const char* name, handle value, bool = false) { attr(name) = value; }

  template <class F, class... Extra>
  module_& def(const char* name, F function, const Extra&... extra) {
    using namespace keel::compat;
    attr(name) = make_function(make_overload(std::move(function), kSignature<F>, false, extra...),
                               name, *this);
    return *this;
  }
};
using module = module_;

struct dynamic_attr {};
struct arithmetic {};
struct module_local {
  explicit module_local(bool = true) {}
};

namespace detail {

template <class... A>
struct Constructor {};

template <class F>
struct Factory {
  F make;
};

template <class Get, class Set>
struct Pickling {
  Get get;
  Set set;
};

}  // namespace detail

template <class... A>
detail::Constructor<A...> init() {
  return {};
}

template <class F>
detail::Factory<F> init(F make) {
  return {std::move(make)};
}

template <class Get, class Set>
detail::Pickling<Get, Set> pickle(Get get, Set set) {
  return {std::move(get), std::move(set)};
}

// Among `Options`, bases count. A holder doesn't: every instance holds a shared_ptr.
template <class T, class... Options>
class class_ : public object {
 public:
  using type = T;

  template <class... Extra>
  class_(handle scope, const char* name, const Extra&... extra) {
    keel::compat::Upcasts bases;
    (inherit<Options>(bases), ...);
    (inherit_from(&extra, bases), ...);
    constexpr bool kHasDict = (std::is_same_v<Extra, dynamic_attr> || ...);
    object::operator=(keel::compat::make_class(scope, name, typeid(T), bases, kHasDict));
    (describe(extra), ...);
  }

  template <class F, class... Extra>
  class_& def(const char* name, F function, const Extra&... extra) {
    attr(name) = keel::compat::as_method(
        keel::compat::make_function(method(std::move(function), extra...), name, *this));
    return *this;
  }

  template <class... A, class... Extra>
  class_& def(detail::Constructor<A...>, const Extra&... extra) {
    auto make = [](A... arguments) {
      if constexpr (std::is_constructible_v<T, A...>) {
        return new T(std::forward<A>(arguments)...);
      } else {
        return new T{std::forward<A>(arguments)...};
      }
    };
    return def(init(make), extra...);
  }

  template <class F, class... Extra>
  class_& def(detail::Factory<F> factory, const Extra&... extra) {
    return def("__init__", constructing(factory.make, keel::compat::kSignature<F>), extra...);
  }

  template <class Get, class Set>
  class_& def(detail::Pickling<Get, Set> both) {
    def("__getstate__", both.get);
    return def("__setstate__", constructing(both.set, keel::compat::kSignature<Set>));
  }

  template <class F, class... Extra>
  class_& def_static(const char* name, F function, const Extra&... extra) {
    module_(*this).def(name, std::move(function), extra...);
    return *this;
  }

  template <class Get, class Set, class... Extra>
  class_& def_property(const char* name, Get get, Set set, const Extra&... extra) {
    using keel::compat::make_function;
    object setter = none();
    if constexpr (!std::is_null_pointer_v<Set>) setter = make_function(method(set), name);
    auto getter = method(get, return_value_policy::reference_internal, extra...);
    attr(name) = detail::builtin("property")(make_function(std::move(getter), name), setter);
    return *this;
  }

  template <class Get, class... Extra>
  class_& def_property_readonly(const char* name, Get get, const Extra&... extra) {
    return def_property(name, get, nullptr, extra...);
  }

  template <class C, class V, class... Extra>
  class_& def_readonly(const char* name, V C::* field, const Extra&... extra) {
    return def_property(name, reader(field), nullptr, extra...);
  }

  template <class C, class V, class... Extra>
  class_& def_readwrite(const char* name, V C::* field, const Extra&... extra) {
    auto set = [field](T& self, const V& value) { self.*field = value; };
    return def_property(name, reader(field), set, extra...);
  }

 private:
  template <class Base>
  static void inherit(keel::compat::Upcasts& bases) {
    static_assert(!std::is_base_of_v<T, Base>,
                  "keel port: Python classes can't override C++ methods through a trampoline");
    if constexpr (std::is_base_of_v<Base, T>) {
      auto upcast = [](void* self) -> void* { return static_cast<Base*>(static_cast<T*>(self)); };
      bases.emplace_back(&typeid(Base), upcast);
    }
  }
  template <class Base, class... More>
  static void inherit_from(const class_<Base, More...>*, keel::compat::Upcasts& bases) {
    inherit<Base>(bases);
  }
  static void inherit_from(const void*, keel::compat::Upcasts&) {}

  template <class Extra>
  void describe(const Extra& extra) {
    if constexpr (std::is_convertible_v<const Extra&, const char*>) doc() = extra;
  }

  // A method may be inherited from a class that isn't bound.
  template <class R, class Self, class... A>
  static auto on_this_class(R (*)(Self, A...)) -> R (*)(T&, A...) {
    return nullptr;
  }

  template <class F, class... Extra>
  static keel::compat::Overload method(F function, const Extra&... extra) {
    using namespace keel::compat;
    if constexpr (std::is_member_function_pointer_v<F>) {
      return make_overload(function, on_this_class(kSignature<F>), true, extra...);
    } else {
      return make_overload(std::move(function), kSignature<F>, true, extra...);
    }
  }

  template <class C, class V>
  static auto reader(V C::* field) {
    return [field](const T& self) -> const V& { return self.*field; };
  }

  template <class F, class R, class... A>
  static auto constructing(F make, R (*)(A...)) {
    return [make](handle self, A... arguments) {
      std::shared_ptr<T> held;
      if constexpr (std::is_same_v<R, T>) {
        held.reset(new T(make(std::forward<A>(arguments)...)));
      } else {
        held = std::shared_ptr<T>(make(std::forward<A>(arguments)...));
      }
      keel::compat::construct(self, typeid(T), std::move(held));
    };
  }
};

template <class T>
class enum_ : public class_<T> {
 public:
  template <class... Extra>
  enum_(handle scope, const char* name, const Extra&... extra)
      : class_<T>(scope, name, extra...), scope_(scope) {
    using Number =
        std::conditional_t<std::is_signed_v<std::underlying_type_t<T>>, int64_t, uint64_t>;
    auto number = [](T self) { return static_cast<Number>(self); };
    auto member = [](Number value) { return static_cast<T>(value); };
    auto label = [members = members_](T self) -> std::string {
      for (auto item : members) {
        if (item.second.template cast<T>() == self) return str(item.first);
      }
      return "???";
    };
    auto full = [=, type = std::string(name)](T self) { return type + "." + label(self); };
    this->attr("__members__") = members_;
    this->def(init(member), arg("value")).def(pickle(number, member));
    this->def_property_readonly("name", label).def_property_readonly("value", number);
    this->def("__int__", number).def("__index__", number).def("__hash__", number);
    this->def("__str__", full);
    this->def("__repr__",
              [=](T self) { return c10::str("<", full(self), ": ", number(self), ">"); });
    // Only an enum without `class` mixes with integers.
    auto operation = [&](const char* method, auto apply) {
      this->def(method, [=](T a, T b) { return apply(number(a), number(b)); }, is_operator());
      if constexpr (std::is_convertible_v<T, Number>) {
        auto mixed = [=](T a, int_ b) { return apply(number(a), b.cast<Number>()); };
        this->def(method, mixed, is_operator());
      }
    };
    operation("__eq__", std::equal_to<>());
    if constexpr ((std::is_same_v<Extra, arithmetic> || ...)) {
      operation("__lt__", std::less<>());
      operation("__le__", std::less_equal<>());
      operation("__gt__", std::greater<>());
      operation("__ge__", std::greater_equal<>());
      for (auto method : {"__and__", "__rand__"}) operation(method, std::bit_and<>());
      for (auto method : {"__or__", "__ror__"}) operation(method, std::bit_or<>());
      for (auto method : {"__xor__", "__rxor__"}) operation(method, std::bit_xor<>());
    }
  }

  enum_& value(const char* name, T member, const char* = nullptr) {
    members_[name] = member;
    this->attr(name) = members_[name];
    return *this;
  }

  enum_& export_values() {
    for (auto item : members_) scope_.attr(std::string(str(item.first)).c_str()) = item.second;
    return *this;
  }

 private:
  object scope_;
  dict members_;
};

inline void register_exception_translator(void (*translator)(std::exception_ptr)) {
  keel::compat::add_translator(translator);
}

template <class E>
object register_exception(handle scope, const char* name, handle base = PyExc_Exception) {
  object made = detail::builtin("type")(name, make_tuple(base),
                                        dict(arg("__module__") = scope.attr("__name__")));
  scope.attr(name) = made;
  keel::compat::add_translator([made](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const E& error) {
      PyErr_SetString(made.ptr(), error.what());
    }
  });
  return made;
}

}  // namespace pybind11

namespace py = pybind11;

namespace torch {
// Its work, turning torch's errors into Python's, is done for every function.
template <class F>
F wrap_pybind_function(F function) {
  return function;
}
}  // namespace torch

#define PYBIND11_MODULE(name, variable, ...)                                                    \
  static void keel_compat_fill(::pybind11::module_&);                                           \
  extern "C" PyObject* C10_CONCATENATE(PyInit_, name)() {                                       \
    static PyModuleDef definition;                                                              \
    return ::keel::compat::make_module(definition, C10_STRINGIZE(name), [](::py::handle made) { \
      ::pybind11::module_ module(made);                                                         \
      keel_compat_fill(module);                                                                 \
    });                                                                                         \
  }                                                                                             \
  static void keel_compat_fill([[maybe_unused]] ::pybind11::module_& variable)
