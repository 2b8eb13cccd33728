// How torch's types cross to Python, and how any type crosses the stable ABI.
#pragma once

#include <keel/compat/python_values.h>
#include <keel/compat/tensor.h>

namespace keel::compat {

KEEL_COMPAT_CROSSES(at::Tensor, "torch.Tensor");
KEEL_COMPAT_CROSSES(at::Generator, "torch.Generator");
KEEL_COMPAT_CROSSES(c10::Device, "torch.device");
KEEL_COMPAT_CROSSES(c10::Layout, "torch.layout");
KEEL_COMPAT_CROSSES(c10::MemoryFormat, "torch.memory_format");
KEEL_COMPAT_CROSSES(c10::Scalar, "Number");
KEEL_COMPAT_CROSSES(c10::ScalarType, "torch.dtype");
template <>
struct Python<c10::SymInt> : Widened<c10::SymInt, long long> {};
template <class T>
struct Python<c10::complex<T>> : Widened<c10::complex<T>, std::complex<T>> {};

// Stable<T> has the type's name in a `schema`. If `kCrosses`, the stable ABI can carry it: `box`
// makes a value that its receiver frees, and `unbox` frees one.
template <class T, class = void>
struct Stable {
  static_assert(!sizeof(T*),
                "keel port: an operator takes or returns a type that torch's schemas lack, or a "
                "custom class");
};

template <class T>
struct OnlyThroughPython {
  static constexpr bool kCrosses = false;
  static StableIValue box(const T&) { std::abort(); }
  static T unbox(StableIValue) { std::abort(); }
};

template <class T, class Bits>
struct ByValue {
  static constexpr bool kCrosses = true;
  static StableIValue box(T value) {
    StableIValue boxed = 0;
    const Bits bits = static_cast<Bits>(value);
    std::memcpy(&boxed, &bits, sizeof bits);
    return boxed;
  }
  static T unbox(StableIValue boxed) {
    Bits bits;
    std::memcpy(&bits, &boxed, sizeof bits);
    return static_cast<T>(bits);
  }
};

template <class T>
struct ByHandle {
  static constexpr bool kCrosses = true;
  static StableIValue box(const T& value);
  static T unbox(StableIValue boxed);
};

#define KEEL_COMPAT_STABLE(Type, label, ...)      \
  template <>                                     \
  struct Stable<Type> : __VA_ARGS__ {             \
    static std::string schema() { return label; } \
  }
KEEL_COMPAT_STABLE(bool, "bool", ByValue<bool, bool>);
KEEL_COMPAT_STABLE(int64_t, "int", ByValue<int64_t, int64_t>);
KEEL_COMPAT_STABLE(double, "float", ByValue<double, double>);
KEEL_COMPAT_STABLE(c10::SymInt, "SymInt", ByValue<c10::SymInt, int64_t>);
KEEL_COMPAT_STABLE(c10::ScalarType, "ScalarType", ByValue<c10::ScalarType, int32_t>);
KEEL_COMPAT_STABLE(c10::Layout, "Layout", ByValue<c10::Layout, int32_t>);
KEEL_COMPAT_STABLE(c10::MemoryFormat, "MemoryFormat", ByValue<c10::MemoryFormat, int32_t>);
KEEL_COMPAT_STABLE(c10::Scalar, "Scalar", OnlyThroughPython<c10::Scalar>);
KEEL_COMPAT_STABLE(at::Generator, "Generator", OnlyThroughPython<at::Generator>);

#define KEEL_COMPAT_BY_HANDLE(Type, label)       \
  template <>                                    \
  StableIValue ByHandle<Type>::box(const Type&); \
  template <>                                    \
  Type ByHandle<Type>::unbox(StableIValue);      \
  KEEL_COMPAT_STABLE(Type, label, ByHandle<Type>)
KEEL_COMPAT_BY_HANDLE(at::Tensor, "Tensor");
KEEL_COMPAT_BY_HANDLE(c10::Device, "Device");
KEEL_COMPAT_BY_HANDLE(std::string, "str");
#undef KEEL_COMPAT_BY_HANDLE
#undef KEEL_COMPAT_STABLE

template <>
struct Stable<std::string_view> : Stable<std::string> {
  static StableIValue box(std::string_view text) { return ByHandle::box(std::string(text)); }
};

template <class K, class V>
struct Stable<c10::Dict<K, V>> : OnlyThroughPython<c10::Dict<K, V>> {
  static std::string schema() {
    return "Dict(" + Stable<K>::schema() + ", " + Stable<V>::schema() + ")";
  }
};

template <class... T>
struct Stable<std::tuple<T...>> : OnlyThroughPython<std::tuple<T...>> {
  static std::string schema() { return "(" + ((", " + Stable<T>::schema()) + ...).substr(2) + ")"; }
};

template <class T>
struct Stable<std::optional<T>> {
  static constexpr bool kCrosses = Stable<T>::kCrosses;
  static std::string schema() { return Stable<T>::schema() + "?"; }
  static StableIValue box(const std::optional<T>& value) {
    return value ? reinterpret_cast<StableIValue>(new StableIValue(Stable<T>::box(*value))) : 0;
  }
  static std::optional<T> unbox(StableIValue boxed) {
    std::unique_ptr<StableIValue> inner(reinterpret_cast<StableIValue*>(boxed));
    return inner ? std::optional<T>(Stable<T>::unbox(*inner)) : std::nullopt;
  }
};

StableIValue box_list(const std::vector<StableIValue>& items);
std::vector<StableIValue> unbox_list(StableIValue boxed);

template <class Container, class T = typename Container::value_type>
struct Listed {
  static constexpr bool kCrosses = Stable<T>::kCrosses;
  static std::string schema() { return Stable<T>::schema() + "[]"; }
  static StableIValue box(const Container& values) {
    std::vector<StableIValue> items;
    items.reserve(values.size());
    for (const T& value : values) items.push_back(Stable<T>::box(value));
    return box_list(items);
  }
  static Container unbox(StableIValue boxed) {
    Container values;
    for (StableIValue item : unbox_list(boxed)) values.push_back(Stable<T>::unbox(item));
    return values;
  }
};

template <class T>
struct Stable<std::vector<T>> : Listed<std::vector<T>> {};
template <class T>
struct Stable<c10::List<T>> : Listed<c10::List<T>> {};
template <class T>
struct Stable<c10::ArrayRef<T>> : Listed<c10::ArrayRef<T>> {};
template <class T>
struct Stable<c10::OptionalArrayRef<T>> : Stable<std::optional<c10::ArrayRef<T>>> {};
template <class T, size_t N>
struct Stable<std::array<T, N>> : Listed<std::array<T, N>> {
  static std::array<T, N> unbox(StableIValue boxed) {
    const auto items = Stable<std::vector<T>>::unbox(boxed);
    TORCH_CHECK(items.size() == N, "expected a list of ", N, " but got ", items.size());
    std::array<T, N> values;
    std::copy(items.begin(), items.end(), values.begin());
    return values;
  }
};

// What an operator returns: nothing, one value, or each of a tuple's.
template <class R>
struct Results {
  static constexpr bool kCrosses = Stable<R>::kCrosses, kAlike = true;
  static std::string schema() { return Stable<R>::schema() + " _0"; }
  static void box(const R& value, StableIValue* stack) { *stack = Stable<R>::box(value); }
  static R unbox(StableIValue* stack) { return Stable<R>::unbox(*stack); }
};

template <>
struct Results<void> {
  static constexpr bool kCrosses = true, kAlike = true;
  static std::string schema() { return "()"; }
  static void unbox(StableIValue*) {}
};

// As in `Tensor _0, int _1`.
template <class... T>
std::string numbered() {
  std::string text;
  [[maybe_unused]] int place = 0;
  ((text += c10::str(place ? ", " : "", Stable<std::decay_t<T>>::schema(), " _", place), ++place),
   ...);
  return text;
}

template <class First, class... T>
struct Results<std::tuple<First, T...>> {
  using Tuple = std::tuple<First, T...>;
  static constexpr bool kCrosses =
      (Stable<std::decay_t<First>>::kCrosses && ... && Stable<std::decay_t<T>>::kCrosses);
  static constexpr bool kAlike = (std::is_same_v<First, T> && ...);
  static std::string schema() { return "(" + numbered<First, T...>() + ")"; }
  static void box(const Tuple& values, StableIValue* stack) {
    auto each = [&](const auto&... value) {
      ((*stack++ = Stable<std::decay_t<decltype(value)>>::box(value)), ...);
    };
    std::apply(each, values);
  }
  static Tuple unbox(StableIValue* stack) {
    return Tuple{Stable<First>::unbox(*stack++), Stable<T>::unbox(*stack++)...};
  }
};

}  // namespace keel::compat
