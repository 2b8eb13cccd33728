#include <keel/binding.h>

#include "heavy.h"

keel::Tensor twice(const keel::Tensor& x) {
  const keel::Call call("twice", "x", x);
  keel::Tensor out = call.copy(x, call.place());
  heavy->scale(static_cast<float*>(out.data_ptr()), out.numel());
  return out;
}

int64_t light(const keel::Tensor& x) { return x.numel() * factor(); }

STABLE_TORCH_LIBRARY(demo, m) {
  m.def("twice(Tensor x) -> Tensor");
  m.def("light(Tensor x) -> int");
}

KEEL_LIBRARY_IMPL(demo, m) {
  m.impl("twice", TORCH_BOX(&twice));
  m.impl("light", TORCH_BOX(&light));
}
