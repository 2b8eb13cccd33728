// A C++ function as a Python one: overloads, keywords, defaults and exceptions.
#pragma once

#include <keel/compat/python_values.h>

namespace pybind11 {
struct kw_only {};
struct pos_only {};
struct is_operator {};
template <class... Guards>
struct call_guard {};
template <size_t kNurse, size_t kPatient>
struct keep_alive {};
}  // namespace pybind11

namespace keel::compat {

template <class F>
struct Signature : Signature<decltype(&F::operator())> {
  using Type = typename Signature<decltype(&F::operator())>::WithoutSelf;
};
template <class R, class... A, bool kNoexcept>
struct Signature<R (*)(A...) noexcept(kNoexcept)> {
  using Type = R (*)(A...);
};
template <class R, class C, class... A, bool kNoexcept>
struct Signature<R (C::*)(A...) noexcept(kNoexcept)> {
  using Type = R (*)(C&, A...);
  using WithoutSelf = R (*)(A...);
};
template <class R, class C, class... A, bool kNoexcept>
struct Signature<R (C::*)(A...) const noexcept(kNoexcept)> : Signature<R (C::*)(A...)> {};

// A null pointer, from whose type a template can deduce the result and the parameters of F.
template <class F>
constexpr typename Signature<std::decay_t<F>>::Type kSignature = nullptr;

struct Overload {
  struct Parameter {
    enum Kind { kPlain, kArgs, kKwargs } kind;
    std::string (*type)();
    std::string name;
    py::object fallback;
    bool converts = true, takes_none = true;
  };

  std::vector<Parameter> parameters;
  std::string (*result)();
  // Null if the arguments don't suit it.
  std::function<py::object(const Overload&, const py::handle* arguments, bool convert)> call;
  std::string doc;
  py::return_value_policy policy = py::return_value_policy::automatic;
  std::function<std::shared_ptr<void>()> guard;
  std::vector<std::pair<size_t, size_t>> kept_alive;
  size_t named = 0, only_positional = 0, most_positional = SIZE_MAX;
  bool is_operator = false, takes_turns = true;

  void add(const char* text) { doc = text; }
  void add(const py::arg& argument);
  void add(const py::arg_v& argument);
  void add(py::return_value_policy chosen) { policy = chosen; }
  void add(py::kw_only) { most_positional = named; }
  void add(py::pos_only) { only_positional = named; }
  void add(py::is_operator) { is_operator = true; }
  template <class... Guards>
  void add(py::call_guard<Guards...>) {
    takes_turns = !(std::is_same_v<Guards, py::gil_scoped_release> || ...);
    guard = [] { return std::make_shared<std::tuple<Guards...>>(); };
  }
  template <size_t kNurse, size_t kPatient>
  void add(py::keep_alive<kNurse, kPatient>) {
    kept_alive.emplace_back(kNurse, kPatient);
  }
};

// While the extension's own code runs. It starts and ends with the GIL held.
class Inside {
 public:
  explicit Inside(const Overload& overload);
  ~Inside();

 private:
  PyThreadState* thread_ = nullptr;
  std::optional<Turn> turn_;
  std::shared_ptr<void> guard_;
};

// A bound class that is returned by pointer or reference goes by the function's policy.
template <class R>
py::object cast_result(R&& result, py::return_value_policy policy, py::handle parent) {
  using Policy = py::return_value_policy;
  using T = std::remove_cv_t<std::remove_pointer_t<std::decay_t<R>>>;
  constexpr bool kPointer = std::is_pointer_v<std::decay_t<R>>;
  if constexpr (!std::is_class_v<T> || std::is_same_v<T, PyObject> || !kIsBound<T> ||
                !(kPointer || std::is_lvalue_reference_v<R>)) {
    return to_python(std::forward<R>(result));
  } else {
    T* address;
    if constexpr (kPointer) {
      address = const_cast<T*>(result);
    } else {
      address = const_cast<T*>(&result);
    }
    if (policy == Policy::automatic) policy = kPointer ? Policy::take_ownership : Policy::copy;
    if ((policy == Policy::copy || policy == Policy::move) && address &&
        !has_instance(typeid(T), address)) {
      if constexpr (std::is_copy_constructible_v<T>) return to_python(*address);
      throw py::cast_error("a result of type " + Python<T>::name() + " can't be copied");
    }
    return Python<T>::refer(address, [&]() -> std::shared_ptr<void> {
      if constexpr (std::is_destructible_v<T>) {
        if (policy == Policy::take_ownership) return std::shared_ptr<T>(address);
      }
      return policy == Policy::reference_internal ? std::make_shared<py::object>(parent) : nullptr;
    });
  }
}

template <class F, class R, class... A, size_t... I>
py::object invoke(F& function, R (*)(A...), std::index_sequence<I...>, const Overload& overload,
                  const py::handle* given, [[maybe_unused]] bool convert) {
  std::tuple<Argument<A>...> held;
  if (!(std::get<I>(held).load(given[I], convert && overload.parameters[I].converts) && ...)) {
    return {};
  }
  auto run = [&]() -> R {
    Inside inside(overload);
    return std::invoke(function, std::get<I>(held).get()...);
  };
  if constexpr (std::is_void_v<R>) {
    return run(), py::none();
  } else {
    return cast_result<R>(run(), overload.policy, sizeof...(A) ? given[0] : py::handle());
  }
}

template <class T>
std::string python_name() {
  if constexpr (std::is_void_v<T>) {
    return "None";
  } else {
    return Python<Owned<T>>::name();
  }
}

template <class F, class R, class... A, class... Extra>
Overload make_overload(F function, R (*signature)(A...), bool is_method, const Extra&... extra) {
  using P = Overload::Parameter;
  Overload made;
  made.parameters = {P{std::is_same_v<Owned<A>, py::args>     ? P::kArgs
                       : std::is_same_v<Owned<A>, py::kwargs> ? P::kKwargs
                                                              : P::kPlain,
                       python_name<A>}...};
  made.result = python_name<R>;
  made.call = [function = std::move(function), signature](
                  const Overload& overload, const py::handle* given, bool convert) mutable {
    return compat::invoke(function, signature, std::index_sequence_for<A...>(), overload, given,
                          convert);
  };
  if (is_method) made.add(py::arg("self"));
  (made.add(extra), ...);
  return made;
}

// With a `scope`, it joins the overloads that were defined there under that name.
py::object make_function(Overload overload, const char* name = "", py::handle scope = {});

// Raises the exception that is being handled in Python.
void raise_in_python();
void add_translator(std::function<void(std::exception_ptr)> translator);

}  // namespace keel::compat

namespace pybind11 {

struct cpp_function : function {
  template <class F, class... Extra,
            std::enable_if_t<!std::is_base_of_v<handle, std::decay_t<F>>, int> = 0>
  cpp_function(F callable, const Extra&... extra)
      : function(keel::compat::make_function(keel::compat::make_overload(
            std::move(callable), keel::compat::kSignature<F>, false, extra...))) {}
};

struct const_t {};
constexpr const_t const_;

template <class... A>
struct OverloadCast {
  template <class R>
  constexpr auto operator()(R (*function)(A...)) const {
    return function;
  }
  template <class R, class C>
  constexpr auto operator()(R (C::*method)(A...)) const {
    return method;
  }
  template <class R, class C>
  constexpr auto operator()(R (C::*method)(A...) const, const_t) const {
    return method;
  }
};
template <class... A>
constexpr OverloadCast<A...> overload_cast;

}  // namespace pybind11

namespace keel::compat {

template <class R, class... A>
struct Python<std::function<R(A...)>> {
  static std::string name() { return "Callable"; }
  static std::optional<std::function<R(A...)>> load(py::handle value, bool) {
    if (value.is_none()) return std::function<R(A...)>();
    if (!py::function::check_(value)) return {};
    return [held = py::object(value)](A... arguments) {
      return held(std::forward<A>(arguments)...).template cast<R>();
    };
  }
  static py::object cast(const std::function<R(A...)>& value) {
    return value ? py::object(py::cpp_function(value)) : py::none();
  }
};

}  // namespace keel::compat
