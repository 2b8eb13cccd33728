// The binding: schema, checks, allocation and stream. It is compiled into every backend.
#include <keel/binding.h>
#include <keel/cpu.h>
#include <torch/csrc/stable/ops.h>

#include "swiglu.h"

namespace {

using keel::ScalarType;
using keel::Tensor;

template <class T>
Tensor run(const keel::Call& call, const Tensor& gate, const Tensor& up) {
  Tensor out = call.empty(gate.sizes());
  if (out.numel() == 0) return out;
  const Tensor dense_gate = gate.is_contiguous() ? gate : call.copy(gate, call.place());
  const Tensor dense_up = up.is_contiguous() ? up : call.copy(up, call.place());
  const T *a = dense_gate.const_data_ptr<T>(), *b = dense_up.const_data_ptr<T>();
  T* const result = out.mutable_data_ptr<T>();
#if defined(KEEL_BACKEND_CUDA)
  const keel::DeviceScope scope(call.place());
  swiglu_cuda(a, b, result, out.numel(), scope.stream());
#else
  keel::cpu::with_best([&](auto cpu) {
    // These are torch's own threads, so it obeys torch.set_num_threads and needs no OpenMP.
    torch::stable::parallel_for(0, out.numel(), 32768, [=](int64_t begin, int64_t end) {
      swiglu_cpu<decltype(cpu)>(a + begin, b + begin, result + begin, end - begin);
    });
  });
#endif
  return out;
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  const keel::Call call("swiglu", "gate", gate);
  call.check_alike("up", up);
  KEEL_CHECK(up.sizes().equals(gate.sizes()), "swiglu: up has shape ", keel::describe(up.sizes()),
             " but gate has ", keel::describe(gate.sizes()), ". Expand them to one shape.");
  switch (gate.scalar_type()) {
    case ScalarType::Half:
      return run<Half>(call, gate, up);
    case ScalarType::BFloat16:
      return run<BFloat16>(call, gate, up);
    case ScalarType::Float:
      return run<float>(call, gate, up);
    case ScalarType::Double:
      return run<double>(call, gate, up);
    default:
      keel::fail("swiglu: gate is ", keel::describe(gate.scalar_type()),
                 ". Convert it to float16, bfloat16, float32 or float64.");
  }
}

}  // namespace

// The CPU library is always loaded, and first, so it alone defines the schema.
#if defined(KEEL_BACKEND_CPU)
STABLE_TORCH_LIBRARY(keel_template, m) { m.def("swiglu(Tensor gate, Tensor up) -> Tensor"); }
#endif

KEEL_LIBRARY_IMPL(keel_template, m) { m.impl("swiglu", TORCH_BOX(&swiglu)); }
