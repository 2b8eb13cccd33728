// torch::autograd::Function, served by a torch.autograd.Function that calls its two halves.
#pragma once

#include <keel/compat/context.h>
#include <keel/compat/ivalue.h>

namespace keel::compat {
struct Differentiation;
}

namespace torch::autograd {

using Variable = Tensor;
using variable_list = std::vector<Tensor>;
using tensor_list = variable_list;
using c10::AutoGradMode;
using c10::GradMode;

class AutogradContext {
 public:
  std::unordered_map<std::string, IValue> saved_data;

  void save_for_backward(variable_list tensors) { saved_ = std::move(tensors); }
  variable_list get_saved_variables() const;
  void mark_dirty(const variable_list& tensors) { dirty_ = tensors; }
  void mark_non_differentiable(const variable_list& tensors) { constant_ = tensors; }
  void set_materialize_grads(bool on) { materialize_ = on; }
  // Counts only the inputs that are tensors.
  bool needs_input_grad(size_t place) const;

 private:
  friend struct keel::compat::Differentiation;
  variable_list saved_, dirty_, constant_;
  bool materialize_ = true;
  // Python's context, which owns this one.
  pybind11::handle python_;
};

inline bool any_variable_requires_grad(const variable_list& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](auto& t) { return t.requires_grad(); });
}

variable_list grad(const variable_list& outputs, const variable_list& inputs,
                   const variable_list& grad_outputs = {}, optional<bool> retain_graph = {},
                   bool create_graph = false, bool allow_unused = false);

}  // namespace torch::autograd

namespace keel::compat {

// One call of a Function.
struct Differentiation {
  using Context = torch::autograd::AutogradContext;
  using Tensors = std::vector<at::Tensor>;

  template <class A>
  void add(const A& argument) {
    if constexpr (std::is_same_v<A, std::optional<at::Tensor>>) {
      argument && argument->defined() ? add(*argument) : add(nullptr);
    } else if constexpr (std::is_same_v<A, at::TensorList>) {
      for (const at::Tensor& tensor : argument) add(tensor);
    } else {
      is_tensor.push_back(std::is_same_v<A, at::Tensor>);
      if constexpr (std::is_same_v<A, at::Tensor>) inputs.push_back(argument);
    }
  }

  Tensors run();

  const std::type_info& function;
  std::function<Tensors(Context*)> forward;
  Tensors (*backward)(Context*, Tensors);
  Tensors inputs;
  std::vector<bool> is_tensor;

 private:
  struct Node;
  py::handle python_class() const;
  py::object record(py::handle context);
};

}  // namespace keel::compat

namespace torch::autograd {

template <class T>
struct Function {
  template <class Self = T, class... A>
  static auto apply(A&&... arguments) {
    using Result = decltype(Self::forward(nullptr, std::forward<A>(arguments)...));
    constexpr bool kOne = std::is_same_v<Result, Tensor>;
    auto forward = [&](AutogradContext* context) -> variable_list {
      return {Self::forward(context, std::forward<A>(arguments)...)};
    };
    auto backward = [](AutogradContext* context, variable_list gradients) -> variable_list {
      return Self::backward(context, gradients);
    };
    keel::compat::Differentiation call{typeid(T), forward, backward};
    (call.add(arguments), ...);
    if constexpr (kOne) {
      return Tensor(std::move(call.run()[0]));
    } else {
      return call.run();
    }
  }
};

}  // namespace torch::autograd
