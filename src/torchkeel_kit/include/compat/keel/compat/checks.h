// The checks of ATen/TensorUtils.h.
#pragma once

#include <keel/compat/aten.h>

namespace at {

using CheckedFrom = const char*;

struct TensorArg {
  TensorArg(const Tensor& tensor, const char* name, int pos)
      : tensor(tensor), name(name), pos(pos) {}
  const Tensor* operator->() const { return &tensor; }
  const Tensor& operator*() const { return tensor; }
  friend std::ostream& operator<<(std::ostream& out, const TensorArg& t) {
    return out << "argument #" << t.pos << " '" << t.name << "'";
  }
  const Tensor& tensor;
  const char* name;
  int pos;
};

#define KEEL_COMPAT_EXPECT(condition, ...) \
  TORCH_CHECK(condition, "Expected ", __VA_ARGS__, " (while checking arguments for ", from, ")")

inline void checkDefined(CheckedFrom from, const TensorArg& t) {
  KEEL_COMPAT_EXPECT(t->defined(), "tensor for ", t, " to be non-null, but it was undefined");
}

inline void checkDim(CheckedFrom from, const TensorArg& t, int64_t dim) {
  KEEL_COMPAT_EXPECT(t->dim() == dim, dim, "-dimensional tensor, but got ", t->dim(),
                     "-dimensional tensor for ", t);
}

inline void checkDimRange(CheckedFrom from, const TensorArg& t, int64_t start, int64_t end) {
  KEEL_COMPAT_EXPECT(start <= t->dim() && t->dim() < end, start, " to ", end - 1,
                     " dimensions, but got ", t->dim(), "-dimensional tensor for ", t);
}

inline void checkSize(CheckedFrom from, const TensorArg& t, IntArrayRef sizes) {
  KEEL_COMPAT_EXPECT(t->sizes() == sizes, "tensor of size ", sizes, ", but got tensor of size ",
                     t->sizes(), " for ", t);
}

inline void checkSize(CheckedFrom from, const TensorArg& t, int64_t dim, int64_t size) {
  KEEL_COMPAT_EXPECT(t->size(dim) == size, "tensor to have size ", size, " at dimension ", dim,
                     ", but got size ", t->size(dim), " for ", t);
}

inline void checkNumel(CheckedFrom from, const TensorArg& t, int64_t numel) {
  KEEL_COMPAT_EXPECT(t->numel() == numel, "tensor for ", t, " to have ", numel,
                     " elements; but it actually has ", t->numel(), " elements");
}

inline void checkContiguous(CheckedFrom from, const TensorArg& t) {
  KEEL_COMPAT_EXPECT(t->is_contiguous(), "contiguous tensor, but got non-contiguous tensor for ",
                     t);
}

inline void checkScalarTypes(CheckedFrom from, const TensorArg& t, ArrayRef<ScalarType> types) {
  KEEL_COMPAT_EXPECT(std::count(types.begin(), types.end(), t->scalar_type()), "tensor for ", t,
                     " to have scalar type ", types.vec(), "; but got ", t->toString(), " instead");
}

inline void checkScalarType(CheckedFrom from, const TensorArg& t, ScalarType type) {
  checkScalarTypes(from, t, type);
}

inline void checkDeviceType(CheckedFrom from, TensorList tensors, DeviceType type) {
  for (const Tensor& t : tensors) {
    KEEL_COMPAT_EXPECT(!t.defined() || t.device().type() == type, "tensor to have ", type,
                       " DeviceType, but got tensor with ", t.device().type(), " DeviceType");
  }
}

// Each has a form for a pair, and one for all defined tensors of a list.
#define KEEL_COMPAT_SAME(Name, what, property, same)                                           \
  inline void checkSame##Name(CheckedFrom from, const TensorArg& a, const TensorArg& b) {      \
    KEEL_COMPAT_EXPECT(same, "tensor for ", a, " to have the same " what " as tensor for ", b, \
                       "; but ", a->property(), " does not equal ", b->property());            \
  }                                                                                            \
  inline void checkAllSame##Name(CheckedFrom from, ArrayRef<TensorArg> all) {                  \
    const TensorArg* first = nullptr;                                                          \
    for (const TensorArg& t : all) {                                                           \
      if (t->defined() && first) checkSame##Name(from, *first, t);                             \
      if (t->defined() && !first) first = &t;                                                  \
    }                                                                                          \
  }
KEEL_COMPAT_SAME(Dim, "dimension", dim, a->dim() == b->dim())
KEEL_COMPAT_SAME(GPU, "GPU", device, !a->is_cpu() && a->device() == b->device())
KEEL_COMPAT_SAME(Numel, "number of elements", numel, a->numel() == b->numel())
KEEL_COMPAT_SAME(Size, "size", sizes, a->sizes() == b->sizes())
KEEL_COMPAT_SAME(Type, "type", toString, a->type() == b->type())
#undef KEEL_COMPAT_SAME
#undef KEEL_COMPAT_EXPECT

inline void checkAllDefined(CheckedFrom from, ArrayRef<TensorArg> all) {
  for (const TensorArg& t : all) checkDefined(from, t);
}

inline void checkAllContiguous(CheckedFrom from, ArrayRef<TensorArg> all) {
  for (const TensorArg& t : all) {
    if (t->defined()) checkContiguous(from, t);
  }
}

}  // namespace at
