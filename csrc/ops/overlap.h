// Whether tensors share memory. Each answer of "no" is certain.
#pragma once

#include <algorithm>
#include <array>

#include "ops/arguments.h"

namespace torchkeel {

// The bytes of a tensor of up to four dimensions.
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor)
      : start_(reinterpret_cast<intptr_t>(tensor.const_data_ptr())),
        element_(tensor.numel() > 0 ? tensor.element_size() : 0) {
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t dim = 0; dim < sizes.size() && dim < axes_.size(); ++dim) {
      if (sizes[dim] > 1) axes_[dim] = {strides[dim] * element_, sizes[dim] - 1};
    }
    std::sort(axes_.begin(), axes_.end(), [](Axis a, Axis b) { return a.step > b.step; });
  }

  // Whether two of its own elements may lie in one place.
  bool repeats() const {
    for (size_t i = 0; i < axes_.size() && element_ > 0; ++i) {
      if (axes_[i].last > 0 && axes_[i].step < reach(i + 1)) return true;
    }
    return false;
  }

  // Whether the ranges from their first to their last bytes meet.
  bool is_near(const Footprint& other) const {
    return element_ > 0 && other.element_ > 0 && start_ < other.start_ + other.reach(0) &&
           other.start_ < start_ + reach(0);
  }

  // Tells interleaved tensors apart, as far as their largest strides agree. Neither may repeat.
  bool meets(const Footprint& other) const {
    return is_near(other) && meets(other, 0, other.start_ - start_);
  }

 private:
  using Sizes = keel::Sizes;

  struct Axis {
    int64_t step, last;
  };

  // The length of what the axes from `first` on span.
  int64_t reach(size_t first) const {
    int64_t bytes = element_;
    for (size_t i = first; i < axes_.size(); ++i) bytes += axes_[i].step * axes_[i].last;
    return bytes;
  }

  // For the axes from `i` on, where those of `other` start `gap` bytes after these.
  bool meets(const Footprint& other, size_t i, int64_t gap) const {
    if (gap >= reach(i) || -gap >= other.reach(i)) return false;
    if (i == axes_.size() || axes_[i].step == 0 || axes_[i].step != other.axes_[i].step)
      return true;
    const int64_t step = axes_[i].step;
    for (int64_t apart = gap / step - 1; apart <= gap / step + 1; ++apart) {
      const bool exists = apart <= axes_[i].last && -apart <= other.axes_[i].last;
      if (exists && meets(other, i + 1, gap - apart * step)) return true;
    }
    return false;
  }

  int64_t start_, element_;
  std::array<Axis, 4> axes_{};
};

inline bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.sizes().equals(b.sizes()) &&
         a.strides().equals(b.strides());
}

}  // namespace torchkeel
