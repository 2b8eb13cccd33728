// Reads an operator's arguments straight into the structs that hold them, for a schema that is too
// long for a list of parameters.
#pragma once

#include <keel/binding.h>

namespace torchkeel {

// The kernel owns each argument, so it must read them all before anything can throw.
class Stack {
 public:
  explicit Stack(StableIValue* values) : values_(values) {}

  template <class T = keel::Tensor>
  T next() {
    return torch::stable::detail::to<T>(values_[read_++]);
  }

  template <class... T>
  void read(T&... targets) {
    ((targets = next<T>()), ...);
  }

  template <class... T>
  void give(const T&... results) {
    int i = 0;
    ((values_[i++] = torch::stable::detail::from(results)), ...);
  }

 private:
  StableIValue* values_;
  int read_ = 0;
};

template <void (*kKernel)(Stack&)>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  Stack stack(values);
  kKernel(stack);
}

}  // namespace torchkeel
