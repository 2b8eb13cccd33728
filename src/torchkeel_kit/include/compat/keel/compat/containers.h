// c10's containers and small helpers.
#pragma once

#include <keel/compat/errors.h>
#include <torch/headeronly/util/HeaderOnlyArrayRef.h>
#include <torch/headeronly/util/Metaprogramming.h>
#include <torch/headeronly/util/irange.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <iomanip>
#include <iostream>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <string_view>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <variant>

namespace c10 {

using std::call_once;
using std::make_optional;
using std::nullopt;
using std::nullopt_t;
using std::once_flag;
using std::optional;
using std::string_view;

template <class T>
using ArrayRef = HeaderOnlyArrayRef<T>;
using IntArrayRef = ArrayRef<int64_t>;
using SymIntArrayRef = IntArrayRef;

template <class T>
struct OptionalArrayRef : std::optional<ArrayRef<T>> {
  using Base = std::optional<ArrayRef<T>>;
  OptionalArrayRef() = default;
  OptionalArrayRef(std::nullopt_t) {}
  OptionalArrayRef(const T& one) : Base(ArrayRef<T>(one)) {}
  OptionalArrayRef(const std::initializer_list<T>& values) : Base(ArrayRef<T>(values)) {}
  template <class U, std::enable_if_t<std::is_class_v<U> && std::is_constructible_v<Base, const U&>,
                                      int> = 0>
  OptionalArrayRef(const U& values) : Base(values) {}
};
using OptionalIntArrayRef = OptionalArrayRef<int64_t>;

template <class T, unsigned kInline = 0>
struct SmallVector : std::vector<T> {
  using std::vector<T>::vector;
  SmallVector(ArrayRef<T> values) : std::vector<T>(values.begin(), values.end()) {}
  template <class Iterator>
  void append(Iterator first, Iterator last) {
    this->insert(this->end(), first, last);
  }
  void append(ArrayRef<T> values) { append(values.begin(), values.end()); }
  void append(std::initializer_list<T> values) { append(values.begin(), values.end()); }
};
using DimVector = SmallVector<int64_t, 5>;

// Copies of a List or a Dict share their elements.
template <class T>
class List {
 public:
  using value_type = T;
  List() = default;
  List(std::initializer_list<T> values) { *items_ = values; }
  List(ArrayRef<T> values) { items_->assign(values.begin(), values.end()); }

  auto begin() const { return items_->begin(); }
  auto end() const { return items_->end(); }
  size_t size() const { return items_->size(); }
  bool empty() const { return items_->empty(); }
  T get(size_t i) const { return items_->at(i); }
  void set(size_t i, T value) const { items_->at(i) = std::move(value); }
  decltype(auto) operator[](size_t i) const { return items_->at(i); }
  void push_back(T value) const { items_->push_back(std::move(value)); }
  template <class... A>
  void emplace_back(A&&... arguments) const {
    items_->emplace_back(std::forward<A>(arguments)...);
  }
  void reserve(size_t count) const { items_->reserve(count); }
  void clear() const { items_->clear(); }
  std::vector<T> vec() const { return *items_; }

 private:
  std::shared_ptr<std::vector<T>> items_ = std::make_shared<std::vector<T>>();
};

// In the order of insertion.
template <class Key, class Value>
class Dict {
 public:
  using key_type = Key;
  using mapped_type = Value;
  struct Entry : std::pair<Key, Value> {
    const Key& key() const { return this->first; }
    const Value& value() const { return this->second; }
    void setValue(Value value) { this->second = std::move(value); }
  };
  using iterator = typename std::list<Entry>::iterator;

  iterator begin() const { return state_->entries.begin(); }
  iterator end() const { return state_->entries.end(); }
  size_t size() const { return state_->entries.size(); }
  bool empty() const { return size() == 0; }
  bool contains(const Key& key) const { return state_->places.count(key); }
  iterator find(const Key& key) const { return contains(key) ? state_->places[key] : end(); }
  Value at(const Key& key) const { return state_->places.at(key)->second; }
  void reserve(size_t count) const { state_->places.reserve(count); }

  std::pair<iterator, bool> insert(const Key& key, Value value) const {
    if (contains(key)) return {find(key), false};
    return {state_->places[key] = state_->entries.insert(end(), {{key, std::move(value)}}), true};
  }
  std::pair<iterator, bool> insert_or_assign(const Key& key, const Value& value) const {
    auto placed = insert(key, value);
    placed.first->second = value;
    return placed;
  }

 private:
  struct State {
    std::list<Entry> entries;
    std::unordered_map<Key, iterator> places;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Always owns: a copy of a tensor is one more reference to it.
template <class T>
struct MaybeOwned : std::optional<T> {
  static MaybeOwned borrowed(const T& value) { return {{value}}; }
  static MaybeOwned owned(T value) { return {{std::move(value)}}; }
  template <class... A>
  static MaybeOwned owned(std::in_place_t, A&&... arguments) {
    return owned(T(std::forward<A>(arguments)...));
  }
};

template <class Iterator>
int64_t multiply_integers(Iterator first, Iterator last) {
  return std::accumulate(first, last, int64_t{1}, std::multiplies<>());
}

template <class Container>
int64_t multiply_integers(const Container& values) {
  return multiply_integers(values.begin(), values.end());
}

template <class Container>
int64_t sum_integers(const Container& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

inline int64_t maybe_wrap_dim(int64_t dim, int64_t dims, bool wrap_scalar = true) {
  TORCH_CHECK_INDEX(dims > 0 || wrap_scalar, "Dimension specified as ", dim,
                    " but tensor has no dimensions");
  dims = std::max<int64_t>(dims, 1);
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims,
                    "Dimension out of range (expected to be in range of [", -dims, ", ", dims - 1,
                    "], but got ", dim, ")");
  return dim < 0 ? dim + dims : dim;
}

template <class T>
C10_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
C10_HOST_DEVICE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace c10
