#include <c10/util/ThreadLocal.h>  // A port lacks it, and nothing of it is used.
#include <torch/script.h>

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace {

struct Power : torch::autograd::Function<Power> {
  static variable_list forward(AutogradContext* ctx, Tensor x, int64_t n,
                               std::optional<Tensor> scale) {
    Tensor result = x.pow(n) * scale.value_or(torch::ones({})), sign = x.sign();
    ctx->save_for_backward({x, scale.value_or(Tensor())});
    ctx->saved_data["n"] = n;
    ctx->saved_data["sizes"] = x.sizes();
    ctx->mark_non_differentiable({sign});
    return {result, sign};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const auto saved = ctx->get_saved_variables();
    const int64_t n = ctx->saved_data["n"].toInt();
    Tensor of_x = (grads[0] * n * saved[0].pow(n - 1)).view(ctx->saved_data["sizes"].toIntVector());
    if (!saved[1].defined()) return {of_x, Tensor(), Tensor()};
    Tensor of_scale = ctx->needs_input_grad(1) ? (grads[0] * saved[0].pow(n)).sum() : Tensor();
    return {of_x * saved[1], Tensor(), of_scale};
  }
};

struct Triple : torch::autograd::Function<Triple> {
  static Tensor forward(AutogradContext* ctx, Tensor x) {
    for (int64_t i = 0; i < x.numel(); ++i) x.data_ptr<float>()[i] *= 3;
    ctx->mark_dirty({x});
    return x;
  }
  static variable_list backward(AutogradContext*, variable_list grads) { return {grads[0] * 3}; }
};

std::tuple<Tensor, Tensor> power(Tensor x, int64_t n, std::optional<Tensor> scale) {
  const auto results = Power::apply(x, n, scale);
  return {results[0], results[1]};
}

void fill(Tensor& x, double value) { std::fill_n(x.data_ptr<float>(), x.numel(), value); }

std::tuple<int64_t, std::string, std::vector<double>, bool> mixed(at::IntArrayRef sizes,
                                                                  std::string_view text,
                                                                  const std::optional<double>& more,
                                                                  at::TensorList tensors,
                                                                  at::ScalarType type) {
  TORCH_CHECK(!sizes.empty(), "no sizes");
  TORCH_CHECK_VALUE(!text.empty(), "no text");
  return {sizes.back() + tensors.size(), c10::str(text, type), {more.value_or(-1)}, true};
}

Tensor shift(const Tensor& x, const at::Scalar& by, bool twice) {
  return x + by + (twice ? by : 0);
}

c10::Dict<std::string, Tensor> doubled(const c10::Dict<std::string, Tensor>& given) {
  c10::Dict<std::string, Tensor> made;
  for (const auto& entry : given) made.insert(entry.key(), entry.value() * 2);
  return made;
}

Tensor negate(const Tensor& x) {
  static auto op = c10::Dispatcher::singleton()
                       .findSchemaOrThrow("sample::negate", "")
                       .typed<Tensor(const Tensor&)>();
  return op.call(x);
}

struct Negate : torch::autograd::Function<Negate> {
  static Tensor forward(AutogradContext*, const Tensor& x) {
    at::AutoDispatchBelowADInplaceOrView below;
    return negate(x);
  }
  static variable_list backward(AutogradContext*, variable_list grads) {
    return {negate(grads[0])};
  }
};

auto registry =
    torch::RegisterOperators().op("sample::power", &power).op("sample::triple", [](Tensor x) {
      return Triple::apply(x);
    });

}  // namespace

TORCH_LIBRARY(sample, m) {
  m.def("fill(Tensor(a!) x, float value=1.5) -> ()", {at::Tag::needs_fixed_stride_order});
  m.def("fill_inferred", &fill);
  m.def("mixed", mixed);
  m.def("shift(Tensor x, Scalar by=1, *, bool twice=False) -> Tensor", shift);
  m.def("doubled", doubled);
  m.def("negate(Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(sample, CPU, m) {
  m.impl("fill", TORCH_FN(fill));
  m.impl("negate", [](const Tensor& x) { return -x; });
}

TORCH_LIBRARY_IMPL(sample, Autograd, m) {
  m.impl("negate", [](const Tensor& x) { return Negate::apply(x); });
}
