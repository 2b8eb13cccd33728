// A C++ autograd function in Python's autograd.
#include <typeindex>

#include "support.h"

namespace keel::compat {
namespace {

template <class T>
T& unwrap(py::handle capsule) {
  Gil gil;
  return *static_cast<T*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

std::vector<py::object> as_objects(const std::vector<at::Tensor>& tensors) {
  std::vector<py::object> objects;
  for (const at::Tensor& tensor : tensors) objects.push_back(to_python(tensor));
  return objects;
}

py::object as_tuple(const std::vector<at::Tensor>& tensors) {
  return compat::make_tuple(as_objects(tensors));
}

// None is an undefined tensor.
std::vector<at::Tensor> as_tensors(py::handle values) {
  std::vector<at::Tensor> tensors;
  for (auto& value : values.cast<std::vector<std::optional<at::Tensor>>>()) {
    tensors.push_back(value.value_or(at::Tensor()));
  }
  return tensors;
}

template <class F>
py::object static_method(F function) {
  return py::detail::builtin("staticmethod")(
      py::cpp_function(function, py::call_guard<py::gil_scoped_release>()));
}

}  // namespace

// What backward needs. Python's context owns it.
struct Differentiation::Node {
  Context context;
  Tensors (*backward)(Context*, Tensors);
  std::vector<bool> is_tensor;
  const std::type_info& function;

  py::object differentiate(py::handle gradients) {
    Tensors found = backward(&context, as_tensors(gradients));
    while (found.size() > is_tensor.size() && !found.back().defined()) found.pop_back();
    TORCH_CHECK(found.size() == is_tensor.size(), "function ", demangled(function),
                " returned an incorrect number of gradients (expected ", is_tensor.size(), ", got ",
                found.size(), ")");
    Tensors kept(1);  // For the capsule.
    for (size_t i = 0; i < found.size(); ++i) {
      TORCH_CHECK(is_tensor[i] || !found[i].defined(), "function ", demangled(function),
                  " returned a gradient different that is defined at position ", i + 1,
                  ", but the corresponding forward input was not a Variable");
      if (is_tensor[i]) kept.push_back(found[i]);
    }
    return as_tuple(kept);
  }
};

py::object Differentiation::record(py::handle python) {
  auto* node = new Node{{}, backward, is_tensor, function};
  {
    Gil gil;
    python.attr("keel") =
        checked(PyCapsule_New(node, nullptr, [](PyObject* self) { delete &unwrap<Node>(self); }));
  }
  Context& context = node->context;
  context.python_ = python;
  const Tensors outputs = forward(&context);
  // Python keeps them from here on. An output that stayed would keep its own graph alive.
  Gil gil;
  auto hand_over = [&](PyObject* method, Tensors& tensors) {
    if (tensors.empty()) return;
    py::detail::call(attribute(python, method), as_objects(std::exchange(tensors, {})));
  };
  hand_over(KEEL_NAME("save_for_backward"), context.saved_);
  hand_over(KEEL_NAME("mark_dirty"), context.dirty_);
  hand_over(KEEL_NAME("mark_non_differentiable"), context.constant_);
  if (!context.materialize_) python.attr("set_materialize_grads")(false);
  return as_tuple(outputs);
}

py::handle Differentiation::python_class() const {
  static auto& known = *new std::unordered_map<std::type_index, py::object>;
  if (!known.count(function)) {
    py::dict halves;
    halves["forward"] = static_method([](py::handle context, py::handle call, py::args) {
      return unwrap<Differentiation>(call).record(context);
    });
    halves["backward"] = static_method([](py::handle context, py::args gradients) {
      return unwrap<Node>(context.attr("keel").ptr()).differentiate(gradients);
    });
    const py::object base = py::detail::of_torch("autograd.Function");
    known.emplace(function,
                  base.attr("__class__")(demangled(function), py::make_tuple(base), halves));
  }
  return known.at(function);
}

Differentiation::Tensors Differentiation::run() {
  {
    Gil gil;
    const py::object level =
        attribute(KEEL_TORCH("autograd.forward_ad"), KEEL_NAME("_current_level"));
    if (PyLong_AsLong(level.ptr()) >= 0 || torch::autograd::any_variable_requires_grad(inputs)) {
      std::vector<py::object> arguments{checked(PyCapsule_New(this, nullptr, nullptr))};
      for (const at::Tensor& input : inputs) arguments.push_back(to_python(input));
      return as_tensors(py::detail::call(attribute(python_class(), KEEL_NAME("apply")), arguments));
    }
  }
  // There is nothing to record.
  Context context;
  const c10::NoGradGuard no_grad;
  Tensors outputs = forward(&context);
  if (!context.dirty_.empty()) ask_torch<void>("autograd.graph.increment_version", context.dirty_);
  return outputs;
}

}  // namespace keel::compat

namespace torch::autograd {

variable_list AutogradContext::get_saved_variables() const {
  return python_ ? keel::compat::as_tensors(python_.attr("saved_tensors").ptr()) : saved_;
}

bool AutogradContext::needs_input_grad(size_t place) const {
  return python_ && python_.attr("needs_input_grad")[place + 1].cast<bool>();
}

variable_list grad(const variable_list& outputs, const variable_list& inputs,
                   const variable_list& grad_outputs, optional<bool> retain_graph,
                   bool create_graph, bool allow_unused) {
  return keel::compat::as_tensors(py::detail::of_torch("autograd.grad")(
      outputs, inputs, grad_outputs.empty() ? nullopt : optional(grad_outputs), retain_graph,
      create_graph, py::arg("allow_unused") = allow_unused));
}

}  // namespace torch::autograd
