// Calls of torch's operators.
#include "support.h"

namespace keel::compat {

struct Operator::Found {
  std::string name, overload;
  py::object function;
  // The name of each argument that must be given by it, and null for the others.
  std::vector<py::object> keywords;
  // Whether this torch has the schema that the caller was compiled for.
  bool unchanged;
};

BelowPython::BelowPython() : guard_(call_object(KEEL_TORCH("_C.DisableTorchFunction"))) {
  call_method(guard_, KEEL_NAME("__enter__"));
}

BelowPython::~BelowPython() {
  Py_XDECREF(PyObject_CallMethodObjArgs(guard_.ptr(), KEEL_NAME("__exit__"), Py_None, Py_None,
                                        Py_None, nullptr));
}

std::optional<at::Tensor> as_tensor(const c10::Scalar& number) {
  AtenTensorHandle made;
  if (number.isIntegral()) {
    KEEL_SHIM(aoti_torch_scalar_to_tensor_int64, number.toLong(), &made);
  } else if (number.isFloatingPoint()) {
    KEEL_SHIM(aoti_torch_scalar_to_tensor_float64, number.toDouble(), &made);
  } else {
    return {};
  }
  return at::Tensor::adopt(made);
}

py::object find_operator(const std::string& name, const std::string& overload) {
  const size_t colons = name.find("::");
  return py::detail::of_torch(str("ops.", name.substr(0, colons), ".", name.substr(colons + 2), ".",
                                  overload.empty() ? "default" : overload));
}

const Operator::Found& Operator::found() {
  if (const Found* known = found_.load(std::memory_order_acquire)) return *known;
  Gil gil;
  const py::object schema = KEEL_TORCH("_C.parse_schema")(schema_);
  auto made = std::make_unique<Found>();
  made->name = schema.attr("name").cast<std::string>();
  made->overload = schema.attr("overload_name").cast<std::string>();
  const py::object op = find_operator(made->name, made->overload);
  made->function = op.attr("op");
  made->unchanged = str(schema) == str(py::object(op.attr("_schema")));
  for (py::handle argument : schema.attr("arguments")) {
    const bool named = argument.attr("kwarg_only").cast<bool>();
    made->keywords.push_back(named ? argument.attr("name") : py::object());
  }
  found_.store(made.get(), std::memory_order_release);
  return *made.release();
}

bool Operator::call_stable(std::initializer_list<Operand> operands, StableIValue* stack) {
  const Found& op = found();
  TORCH_CHECK(operands.size() == op.keywords.size(), "wrong number of arguments for ", schema_);
  const bool cross =
      std::all_of(operands.begin(), operands.end(), [](auto& one) { return one.box; });
  if (!cross || !op.unchanged || operands.size() > kMostOperands) return false;
  StableIValue* next = stack;
  for (const Operand& operand : operands) *next++ = operand.box(operand.value);
  return !torch_call_dispatcher(op.name.c_str(), op.overload.c_str(), stack, TORCH_TARGET_VERSION);
}

py::object Operator::call_python(std::initializer_list<Operand> operands) {
  const Found& op = found();
  std::vector<py::object> positional;
  positional.reserve(operands.size());
  py::object keywords;
  auto name = op.keywords.begin();
  for (const Operand& operand : operands) {
    py::object value = operand.cast(operand.value);
    if (const py::object& keyword = *name++) {
      if (!keywords) keywords = checked(PyDict_New());
      check(PyDict_SetItem(keywords.ptr(), keyword.ptr(), value.ptr()));
    } else {
      positional.push_back(std::move(value));
    }
  }
  BelowPython below;
  return py::detail::call(op.function, positional, keywords);
}

}  // namespace keel::compat

c10::OperatorHandle c10::Dispatcher::findSchemaOrThrow(const char* name, const char* overload) {
  using namespace keel::compat;
  Gil gil;
  static auto& known = *new std::map<std::string, std::unique_ptr<Operator>>;
  const py::object schema = find_operator(name, overload).attr("_schema");
  auto& [text, found] = *known.try_emplace(str(schema)).first;
  if (!found) found = std::make_unique<Operator>(text.c_str());
  return {found.get()};
}
