// How C++ values cross to and from Python, by pybind11's rules.
//
// Python<T> has `load`, which gives nothing for a value of another type, `cast`, and a `name` for
// signatures. `load` is told whether it may convert, as from an int to a float.
#pragma once

#include <keel/compat/object.h>

#include <complex>
#include <deque>
#include <typeinfo>

namespace keel::compat {

namespace py = pybind11;

// The type that holds an argument while a function is given a view of it.
template <class T>
struct Owner {
  using type = T;
};
template <class T>
using Owned = typename Owner<std::remove_cv_t<std::remove_reference_t<T>>>::type;
template <class T>
struct Owner<c10::ArrayRef<T>> : Owner<std::vector<T>> {};
template <class T>
struct Owner<c10::OptionalArrayRef<T>> : Owner<std::optional<std::vector<T>>> {};
template <class T>
struct Owner<std::optional<T>> {
  using type = std::optional<Owned<T>>;
};
template <>
struct Owner<std::string_view> : Owner<std::string> {};
template <>
struct Owner<const char*> : Owner<std::string> {};

// `held` as an argument of type A.
template <class A, class Held>
decltype(auto) pass(Held& held) {
  if constexpr (std::is_same_v<std::decay_t<A>, const char*>) {
    return held.c_str();
  } else if constexpr (!std::is_same_v<std::decay_t<A>, Held>) {
    return std::decay_t<A>(held);
  } else {
    return static_cast<A&&>(held);
  }
}

template <class T, template <class...> class Template>
struct Is : std::false_type {};
template <template <class...> class Template, class... A>
struct Is<Template<A...>, Template> : std::true_type {};

// The C++ object inside an instance of a bound class, as a `type`. Empty for anything else.
std::shared_ptr<void> instance_of(py::handle value, const std::type_info& type);
// The instance that already stands for the object, or a new one.
py::object make_instance(const std::type_info& type, void* address,
                         const std::function<std::shared_ptr<void>()>& hold);
bool has_instance(const std::type_info& type, void* address);
bool is_bound(const std::type_info& type);
std::string bound_name(const std::type_info& type);

// Any type that has no rule of its own is taken for one that py::class_ or py::enum_ binds.
template <class T, class>
struct Python {
  static constexpr bool kBound = true;
  static std::string name() { return bound_name(typeid(T)); }
  static T* find(py::handle value) { return static_cast<T*>(instance_of(value, typeid(T)).get()); }
  static std::optional<T> load(py::handle value, bool) {
    if (T* found = find(value)) return *found;
    return {};
  }
  template <class Hold>
  static py::object refer(T* address, Hold hold) {
    if (!address) return py::none();
    if constexpr (std::is_polymorphic_v<T>) {
      if (is_bound(typeid(*address))) {
        return make_instance(typeid(*address), dynamic_cast<void*>(address), hold);
      }
    }
    return make_instance(typeid(T), address, hold);
  }
  template <class U>
  static py::object cast(U&& value) {
    auto held = std::make_shared<T>(std::forward<U>(value));
    return refer(held.get(), [&] { return held; });
  }
};

template <class T, class = void>
constexpr bool kIsBound = false;
template <class T>
constexpr bool kIsBound<T, std::void_t<decltype(Python<T>::kBound)>> = true;

template <class T>
py::object to_python(T&& value) {
  Gil gil;
  using Plain = std::decay_t<T>;
  return Python<std::conditional_t<std::is_same_v<Plain, char*>, const char*, Plain>>::cast(
      std::forward<T>(value));
}

// An argument of type A, on its way from Python.
template <class A, class T = Owned<A>, bool = kIsBound<T>>
struct Argument {
  bool load(py::handle value, bool convert) {
    if (auto loaded = Python<T>::load(value, convert)) held.emplace(std::move(*loaded));
    return held.has_value();
  }
  decltype(auto) get() { return pass<A>(*held); }
  std::optional<T> held;
};

template <class A, class T>
struct Argument<A, T, true> {
  bool load(py::handle value, bool) { return (held = Python<T>::find(value)); }
  std::conditional_t<std::is_rvalue_reference_v<A>, T&&, T&> get() {
    return static_cast<decltype(get())>(*held);
  }
  T* held = nullptr;
};

[[noreturn]] void cannot_cast(py::handle value, const std::string& wanted);

template <class T>
T from_python(py::handle value) {
  Gil gil;
  Argument<T> argument;
  if (!argument.load(value, true)) cannot_cast(value, Python<Owned<T>>::name());
  return argument.get();
}

template <class T>
struct Python<T*> {
  using Pointee = Python<std::remove_cv_t<T>>;
  static std::string name() { return Pointee::name(); }
  static std::optional<T*> load(py::handle value, bool) {
    T* found = Pointee::find(value);
    return found || value.is_none() ? std::optional(found) : std::nullopt;
  }
  static py::object cast(T* value) {
    auto* address = const_cast<std::remove_cv_t<T>*>(value);
    return Pointee::refer(address, [] { return nullptr; });
  }
};

template <class T>
struct Python<std::shared_ptr<T>> {
  using Plain = std::remove_cv_t<T>;
  static std::string name() { return Python<Plain>::name(); }
  static std::optional<std::shared_ptr<T>> load(py::handle value, bool) {
    auto found = std::static_pointer_cast<T>(instance_of(value, typeid(T)));
    return found || value.is_none() ? std::optional(found) : std::nullopt;
  }
  static py::object cast(const std::shared_ptr<T>& value) {
    auto held = std::const_pointer_cast<Plain>(value);
    return Python<Plain>::refer(held.get(), [&] { return held; });
  }
};

template <class T, class Deleter>
struct Python<std::unique_ptr<T, Deleter>> : Python<std::shared_ptr<T>> {};

template <class T>
struct Python<T, std::enable_if_t<std::is_base_of_v<py::handle, T>>> {
  static std::string name() { return "object"; }
  static std::optional<T> load(py::handle value, bool convert) {
    try {
      if (T::check_(value) || (convert && T::kConverts)) return T(value);
    } catch (const py::error_already_set&) {
    }
    return {};
  }
  static py::object cast(py::handle value) { return py::object(value); }
};

// For what only goes to Python.
#define KEEL_COMPAT_CASTS(Type, label, result)                                 \
  template <>                                                                  \
  struct Python<Type> {                                                        \
    using T = Type;                                                            \
    static std::string name() { return label; }                                \
    static py::object cast([[maybe_unused]] const T& value) { return result; } \
  }
KEEL_COMPAT_CASTS(py::accessor, "object", value);
KEEL_COMPAT_CASTS(PyObject*, "object", py::object(value));
KEEL_COMPAT_CASTS(const char*, "str", value ? py::object(py::str(value)) : py::none());
KEEL_COMPAT_CASTS(std::string_view, "str", py::str(value.data(), value.size()));
KEEL_COMPAT_CASTS(std::nullopt_t, "None", py::none());
KEEL_COMPAT_CASTS(std::nullptr_t, "None", py::none());

// For what the support library defines.
#define KEEL_COMPAT_CROSSES(Type, label)                             \
  template <>                                                        \
  struct Python<Type> {                                              \
    static std::string name() { return label; }                      \
    static std::optional<Type> load(py::handle value, bool convert); \
    static py::object cast(const Type& value);                       \
  }
KEEL_COMPAT_CROSSES(bool, "bool");
KEEL_COMPAT_CROSSES(char, "str");
KEEL_COMPAT_CROSSES(long long, "int");
KEEL_COMPAT_CROSSES(unsigned long long, "int");
KEEL_COMPAT_CROSSES(double, "float");
KEEL_COMPAT_CROSSES(std::complex<double>, "complex");
KEEL_COMPAT_CROSSES(std::string, "str");

// A type that crosses as a wider one.
template <class T, class Wide>
struct Widened {
  static std::string name() { return Python<Wide>::name(); }
  static std::optional<T> load(py::handle value, bool convert) {
    auto wide = Python<Wide>::load(value, convert);
    if (!wide || (std::is_integral_v<T> && Wide(T(*wide)) != *wide)) return {};
    return T(*wide);
  }
  static py::object cast(const T& value) { return Python<Wide>::cast(Wide(value)); }
};

template <class T>
struct Python<T, std::enable_if_t<std::is_integral_v<T>>>
    : Widened<T, std::conditional_t<std::is_signed_v<T>, long long, unsigned long long>> {};
template <>
struct Python<float> : Widened<float, double> {};
template <>
struct Python<std::complex<float>> : Widened<std::complex<float>, std::complex<double>> {};

template <class T>
struct Python<std::optional<T>> {
  static std::string name() { return Python<T>::name() + " | None"; }
  static std::optional<std::optional<T>> load(py::handle value, bool convert) {
    if (value.is_none()) return std::make_optional(std::optional<T>());
    auto loaded = Python<T>::load(value, convert);
    return loaded ? std::optional<std::optional<T>>(std::in_place, std::move(loaded))
                  : std::nullopt;
  }
  static py::object cast(const std::optional<T>& value) {
    return value ? Python<T>::cast(*value) : py::none();
  }
};

template <class... T>
struct Python<std::variant<T...>> {
  static std::string name() { return ((" | " + Python<T>::name()) + ...).substr(3); }
  static std::optional<std::variant<T...>> load(py::handle value, bool convert) {
    std::optional<std::variant<T...>> found;
    auto keep = [&](auto loaded) { return loaded && (found.emplace(std::move(*loaded)), true); };
    (void)((keep(Python<T>::load(value, false)) || ...) ||
           (convert && (keep(Python<T>::load(value, true)) || ...)));
    return found;
  }
  static py::object cast(const std::variant<T...>& value) {
    return std::visit([](const auto& held) { return to_python(held); }, value);
  }
};

// The items of a sequence or a set, but not those of text.
std::optional<std::vector<py::object>> items_of(py::handle value);
py::object make_list(const std::vector<py::object>& items);
py::object make_tuple(c10::ArrayRef<py::object> items);

template <class Container, class T = typename Container::value_type>
struct Sequence {
  static std::string name() { return "list[" + Python<T>::name() + "]"; }
  static std::optional<Container> load(py::handle value, bool convert) {
    auto items = items_of(value);
    if (!items) return {};
    Container loaded;
    for (const py::object& item : *items) {
      auto one = Python<T>::load(item, convert);
      if (!one) return {};
      loaded.push_back(std::move(*one));
    }
    return loaded;
  }
  static py::object cast(const Container& values) {
    std::vector<py::object> items;
    for (const T& value : values) items.push_back(Python<T>::cast(value));
    return make_list(items);
  }
};

template <class T>
struct Python<std::vector<T>> : Sequence<std::vector<T>> {};
template <class T>
struct Python<std::list<T>> : Sequence<std::list<T>> {};
template <class T>
struct Python<std::deque<T>> : Sequence<std::deque<T>> {};
template <class T>
struct Python<c10::List<T>> : Sequence<c10::List<T>> {};
template <class T, unsigned N>
struct Python<c10::SmallVector<T, N>> : Sequence<c10::SmallVector<T, N>> {};
template <class T>
struct Python<c10::ArrayRef<T>> : Sequence<c10::ArrayRef<T>> {};
template <class T>
struct Python<c10::OptionalArrayRef<T>> : Python<std::optional<c10::ArrayRef<T>>> {};

template <class T, size_t N>
struct Python<std::array<T, N>> : Sequence<std::array<T, N>> {
  static std::optional<std::array<T, N>> load(py::handle value, bool convert) {
    auto items = Python<std::vector<T>>::load(value, convert);
    if (!items || items->size() != N) return {};
    std::array<T, N> loaded;
    std::move(items->begin(), items->end(), loaded.begin());
    return loaded;
  }
};

template <class Container, class T = typename Container::value_type>
struct Set {
  static std::string name() { return "set[" + Python<T>::name() + "]"; }
  static std::optional<Container> load(py::handle value, bool convert) {
    if (auto items = Python<std::vector<T>>::load(value, convert)) {
      return Container(items->begin(), items->end());
    }
    return {};
  }
  static py::object cast(const Container& values) {
    return py::set(Sequence<Container>::cast(values));
  }
};

template <class T>
struct Python<std::set<T>> : Set<std::set<T>> {};
template <class T>
struct Python<std::unordered_set<T>> : Set<std::unordered_set<T>> {};

template <class Map, class K = typename Map::key_type, class V = typename Map::mapped_type>
struct Mapping {
  static std::string name() { return "dict[" + Python<K>::name() + ", " + Python<V>::name() + "]"; }
  static std::optional<Map> load(py::handle value, bool convert) {
    if (!py::dict::check_(value)) return {};
    Map loaded;
    for (auto item : py::dict(value)) {
      auto key = Python<K>::load(item.first, convert);
      auto mapped = Python<V>::load(item.second, convert);
      if (!key || !mapped) return {};
      loaded.insert_or_assign(*key, std::move(*mapped));
    }
    return loaded;
  }
  static py::object cast(const Map& values) {
    py::dict made;
    for (const auto& entry : values) made[entry.first] = entry.second;
    return std::move(made);
  }
};

template <class K, class V>
struct Python<std::map<K, V>> : Mapping<std::map<K, V>> {};
template <class K, class V>
struct Python<std::unordered_map<K, V>> : Mapping<std::unordered_map<K, V>> {};
template <class K, class V>
struct Python<c10::Dict<K, V>> : Mapping<c10::Dict<K, V>> {};

template <class Tuple, class... T>
struct Product {
  static std::string name() {
    return "tuple[" + ((Python<std::decay_t<T>>::name() + ", ") + ... + std::string()) + "]";
  }
  static std::optional<Tuple> load(py::handle value, bool convert) {
    auto items = items_of(value);
    if (!items || items->size() != sizeof...(T)) return {};
    auto item = items->begin();
    std::tuple<std::optional<T>...> parts{Python<T>::load(*item++, convert)...};
    auto whole = [](auto&... part) {
      return (part && ...) ? std::optional(Tuple(std::move(*part)...)) : std::nullopt;
    };
    return std::apply(whole, parts);
  }
  static py::object cast(const Tuple& values) {
    auto made = [](const auto&... value) {
      return compat::make_tuple(std::vector<py::object>{to_python(value)...});
    };
    return std::apply(made, values);
  }
};

template <class... T>
struct Python<std::tuple<T...>> : Product<std::tuple<T...>, T...> {};
template <class A, class B>
struct Python<std::pair<A, B>> : Product<std::pair<A, B>, A, B> {};

}  // namespace keel::compat

namespace pybind11 {

template <class T, std::enable_if_t<!std::is_base_of_v<handle, std::decay_t<T>>, int> = 0>
object cast(T&& value) {
  return keel::compat::to_python(std::forward<T>(value));
}

template <class T>
T cast(const handle& value) {
  if constexpr (std::is_base_of_v<handle, T>) {
    return T(value);
  } else if constexpr (!std::is_void_v<T>) {
    return keel::compat::from_python<T>(value);
  }
}

template <class T>
bool isinstance(handle value) {
  if constexpr (std::is_base_of_v<handle, T>) {
    return T::check_(value);
  } else {
    keel::compat::Gil gil;
    return keel::compat::Argument<T>().load(value, false);
  }
}

template <class... A>
tuple make_tuple(A&&... values) {
  return keel::compat::make_tuple(
      std::vector<object>{keel::compat::to_python(std::forward<A>(values))...});
}

struct arg {
  explicit arg(const char* name = nullptr) : name(name) {}
  template <class T>
  arg_v operator=(T&& value) const;
  arg& noconvert(bool strict = true) { return converts = !strict, *this; }
  arg& none(bool allowed = true) { return takes_none = allowed, *this; }
  const char* name;
  bool converts = true, takes_none = true;
};

struct arg_v : arg {
  template <class T>
  arg_v(const arg& named, T&& value)
      : arg(named), value(keel::compat::to_python(std::forward<T>(value))) {}
  template <class T>
  arg_v(const char* name, T&& value, const char* = nullptr)
      : arg_v(arg(name), std::forward<T>(value)) {}
  object value;
};

template <class T>
arg_v arg::operator=(T&& value) const {
  return {*this, std::forward<T>(value)};
}

inline namespace literals {
inline arg operator""_a(const char* name, size_t) { return arg(name); }
}  // namespace literals

template <class... A>
dict::dict(const arg_v& first, const A&... rest) : dict(detail::builtin("dict")(first, rest...)) {}

template <class T>
void accessor::operator=(T&& value) {
  set(keel::compat::to_python(std::forward<T>(value)));
}

template <class... A>
void print(A&&... values) {
  detail::builtin("print")(std::forward<A>(values)...);
}

namespace detail {

template <class Self>
accessor Operations<Self>::attr(const char* name) const {
  return {self(), str(name), true};
}

template <class Self>
accessor Operations<Self>::doc() const {
  return attr("__doc__");
}

template <class Self>
template <class Key>
accessor Operations<Self>::operator[](Key&& key) const {
  return {self(), keel::compat::to_python(std::forward<Key>(key)), false};
}

template <class Self>
template <class... A>
object Operations<Self>::operator()(A&&... arguments) const {
  std::vector<object> positional;
  object keywords;
  [[maybe_unused]] auto add = [&](auto&& argument) {
    if constexpr (std::is_same_v<std::decay_t<decltype(argument)>, arg_v>) {
      (keywords ? keywords : keywords = dict())[argument.name] = argument.value;
    } else {
      positional.push_back(keel::compat::to_python(std::forward<decltype(argument)>(argument)));
    }
  };
  (add(std::forward<A>(arguments)), ...);
  return call_back(self(), positional, keywords);
}

template <class Self>
template <class T>
T Operations<Self>::cast() const {
  return pybind11::cast<T>(handle(self()));
}

template <class Self>
template <class T>
bool Operations<Self>::contains(T&& item) const {
  return attr("__contains__")(std::forward<T>(item)).ptr() == Py_True;
}

template <class Self>
iterator Operations<Self>::begin() const {
  return iterator(self());
}

template <class Self>
iterator Operations<Self>::end() const {
  return {};
}

template <class Self>
bool Operations<Self>::is(handle other) const {
  return self() == other.ptr();
}

template <class Self>
bool Operations<Self>::equal(handle other) const {
  return attr("__eq__")(other).ptr() == Py_True;
}

}  // namespace detail

inline object getattr(handle owner, const char* name) { return owner.attr(name); }
inline object getattr(handle owner, const char* name, handle fallback) {
  return hasattr(owner, name) ? getattr(owner, name) : object(fallback);
}
inline void setattr(handle owner, const char* name, handle value) { owner.attr(name) = value; }

}  // namespace pybind11
