// Python's own values.
#include "support.h"

namespace keel::compat {
namespace {

// `value`, unless getting it has raised.
template <class T>
std::optional<T> unless_raised(T value) {
  if (!PyErr_Occurred()) return value;
  PyErr_Clear();
  return {};
}

template <class T>
std::optional<T> load_integer(py::handle value, bool convert, T (*read)(PyObject*)) {
  PyObject* given = value.ptr();
  if (PyLong_Check(given)) return unless_raised(read(given));
  if (PyFloat_Check(given)) return {};
  PyObject* number = PyNumber_Index(given);
  if (!number && convert && PyNumber_Check(given)) PyErr_Clear(), number = PyNumber_Long(given);
  const auto owned = py::reinterpret_steal<py::object>(number);
  return unless_raised(number ? read(number) : 0);
}

py::object filled(PyObject* (*make)(Py_ssize_t), int (*set)(PyObject*, Py_ssize_t, PyObject*),
                  c10::ArrayRef<py::object> items) {
  Gil gil;
  py::object made = checked(make(items.size()));
  for (size_t i = 0; i < items.size(); ++i) set(made.ptr(), i, Py_NewRef(items[i].ptr()));
  return made;
}

}  // namespace

void cannot_cast(py::handle value, const std::string& wanted) {
  throw py::cast_error(str("Unable to cast Python instance of type ",
                           py::handle(value.attr("__class__").ptr()), " to C++ type '", wanted,
                           "'"));
}

std::optional<bool> Python<bool>::load(py::handle value, bool convert) {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  const bool has_truth = value.is_none() || PyType_GetSlot(Py_TYPE(value.ptr()), Py_nb_bool);
  if (!has_truth) return {};
  // numpy's is a bool too.
  if (!convert && value.attr("__class__").attr("__name__").cast<std::string>().find("bool"))
    return {};
  return unless_raised(PyObject_IsTrue(value.ptr()) > 0);
}

py::object Python<bool>::cast(const bool& value) { return checked(PyBool_FromLong(value)); }

std::optional<char> Python<char>::load(py::handle value, bool) {
  const auto text = Python<std::string>::load(value, false);
  return text && text->size() == 1 ? std::optional((*text)[0]) : std::nullopt;
}

py::object Python<char>::cast(const char& value) {
  return checked(PyUnicode_DecodeLatin1(&value, 1, nullptr));
}

std::optional<long long> Python<long long>::load(py::handle value, bool convert) {
  return load_integer(value, convert, PyLong_AsLongLong);
}

py::object Python<long long>::cast(const long long& value) {
  Gil gil;
  return checked(PyLong_FromLongLong(value));
}

std::optional<unsigned long long> Python<unsigned long long>::load(py::handle value, bool convert) {
  return load_integer(value, convert, PyLong_AsUnsignedLongLong);
}

py::object Python<unsigned long long>::cast(const unsigned long long& value) {
  Gil gil;
  return checked(PyLong_FromUnsignedLongLong(value));
}

std::optional<double> Python<double>::load(py::handle value, bool convert) {
  if (!convert && !PyFloat_Check(value.ptr())) return {};
  return unless_raised(PyFloat_AsDouble(value.ptr()));
}

py::object Python<double>::cast(const double& value) { return checked(PyFloat_FromDouble(value)); }

std::optional<std::complex<double>> Python<std::complex<double>>::load(py::handle value,
                                                                       bool convert) {
  if (PyComplex_Check(value.ptr())) {
    return {{PyComplex_RealAsDouble(value.ptr()), PyComplex_ImagAsDouble(value.ptr())}};
  }
  return convert ? Python<double>::load(value, true) : std::nullopt;
}

py::object Python<std::complex<double>>::cast(const std::complex<double>& value) {
  return checked(PyComplex_FromDoubles(value.real(), value.imag()));
}

std::optional<std::string> Python<std::string>::load(py::handle value, bool) {
  if (PyBytes_Check(value.ptr()) || PyByteArray_Check(value.ptr())) {
    return std::string(py::bytes(value));
  }
  if (!PyUnicode_Check(value.ptr())) return {};
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  return unless_raised(text ? std::string(text, size) : std::string());
}

py::object Python<std::string>::cast(const std::string& value) { return py::str(value); }

std::optional<std::vector<py::object>> items_of(py::handle value) {
  PyObject* given = value.ptr();
  const bool is_text = PyUnicode_Check(given) || PyBytes_Check(given);
  if (is_text || !(PySequence_Check(given) || PyAnySet_Check(given) || PyIter_Check(given)))
    return {};
  const auto all = py::reinterpret_steal<py::object>(PySequence_Tuple(given));
  std::vector<py::object> items;
  for (Py_ssize_t i = 0; all && i < PyTuple_Size(all.ptr()); ++i) {
    items.emplace_back(PyTuple_GetItem(all.ptr(), i));
  }
  return unless_raised(std::move(items));
}

py::object make_list(const std::vector<py::object>& items) {
  return filled(PyList_New, PyList_SetItem, items);
}

py::object make_tuple(c10::ArrayRef<py::object> items) {
  return filled(PyTuple_New, PyTuple_SetItem, items);
}

}  // namespace keel::compat
