// at::vec::Vectorized, as loops that the compiler vectorises. An ordinary build of an extension
// gets the same from torch, unless it names an instruction set.
#pragma once

#include <keel/compat/numbers.h>
#include <torch/headeronly/util/BFloat16-math.h>

namespace at::vec {

template <class T>
struct Vectorized {
  using value_type = T;
  using size_type = int;
  static constexpr int size() { return 32 / sizeof(T); }

  Vectorized(T value = T(0)) { std::fill_n(values, size(), value); }
  static Vectorized loadu(const void* from, int64_t count = size()) {
    Vectorized loaded;
    std::memcpy(loaded.values, from, count * sizeof(T));
    return loaded;
  }
  void store(void* to, int count = size()) const { std::memcpy(to, values, count * sizeof(T)); }
  // `a`, with its first `count` lanes from `b`.
  static Vectorized set(Vectorized a, const Vectorized& b, int64_t count = size()) {
    std::copy_n(b.values, count, a.values);
    return a;
  }
  T operator[](int lane) const { return values[lane]; }

  template <class F, class... More>
  Vectorized map(F function, const More&... more) const {
    Vectorized result;
    for (int i = 0; i < size(); ++i) result.values[i] = function(values[i], more.values[i]...);
    return result;
  }

#define KEEL_COMPAT_LANES(name, result)     \
  Vectorized name() const {                 \
    return map([](T x) { return result; }); \
  }
  KEEL_COMPAT_LANES(abs, std::abs(x))
  KEEL_COMPAT_LANES(erf, std::erf(x))
  KEEL_COMPAT_LANES(exp, std::exp(x))
  KEEL_COMPAT_LANES(log, std::log(x))
  KEEL_COMPAT_LANES(neg, -x)
  KEEL_COMPAT_LANES(reciprocal, T(1) / x)
  KEEL_COMPAT_LANES(rsqrt, T(1) / std::sqrt(x))
  KEEL_COMPAT_LANES(sqrt, std::sqrt(x))
  KEEL_COMPAT_LANES(tanh, std::tanh(x))
#undef KEEL_COMPAT_LANES

#define KEEL_COMPAT_LANES(sign)                                               \
  friend Vectorized operator sign(const Vectorized& a, const Vectorized& b) { \
    return a.map([](T x, T y) { return x sign y; }, b);                       \
  }                                                                           \
  Vectorized& operator sign## = (const Vectorized& b) { return *this = *this sign b; }
  KEEL_COMPAT_LANES(+)
  KEEL_COMPAT_LANES(-)
  KEEL_COMPAT_LANES(*)
  KEEL_COMPAT_LANES(/)
#undef KEEL_COMPAT_LANES

  alignas(32) T values[32 / sizeof(T)];
};

template <class T>
Vectorized<T> fmadd(const Vectorized<T>& a, const Vectorized<T>& b, const Vectorized<T>& c) {
  return a * b + c;
}

template <class T>
Vectorized<T> maximum(const Vectorized<T>& a, const Vectorized<T>& b) {
  return a.map([](T x, T y) { return x > y || _isnan(x) ? x : y; }, b);
}

template <class T>
Vectorized<T> minimum(const Vectorized<T>& a, const Vectorized<T>& b) {
  return a.map([](T x, T y) { return x < y || _isnan(x) ? x : y; }, b);
}

template <class T, class F>
T vec_reduce_all(const F& combine, const Vectorized<T>& lanes,
                 int64_t count = Vectorized<T>::size()) {
  Vectorized<T> total = lanes;
  for (int i = 1; i < count; ++i) {
    Vectorized<T> next(lanes[i]);
    total = combine(total, next);
  }
  return total[0];
}

namespace detail {
template <class T, class F, class... In>
void each(const F& function, T* out, int64_t count, const In*... in) {
  constexpr int kLanes = Vectorized<T>::size();
  int64_t i = 0;
  auto apply = [&](auto... lanes) { return function(lanes...); };
  for (; i + kLanes <= count; i += kLanes) apply(Vectorized<T>::loadu(in + i)...).store(out + i);
  if (i < count) apply(Vectorized<T>::loadu(in + i, count - i)...).store(out + i, count - i);
}
}  // namespace detail

template <class T, class F>
void map(const F& function, T* out, const T* a, int64_t count) {
  detail::each(function, out, count, a);
}

template <class T, class F>
void map2(const F& function, T* out, const T* a, const T* b, int64_t count) {
  detail::each(function, out, count, a, b);
}

}  // namespace at::vec
