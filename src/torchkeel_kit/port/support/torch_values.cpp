// torch's values, in Python and in the stable ABI.
#include "support.h"

namespace keel::compat {
namespace {

template <class Enum>
using Names = std::initializer_list<std::pair<Enum, const char*>>;

const Names<c10::ScalarType> kDtypes = {{c10::kFloat, "float32"},
                                        {c10::kHalf, "float16"},
                                        {c10::kBFloat16, "bfloat16"},
                                        {c10::kDouble, "float64"},
                                        {c10::kLong, "int64"},
                                        {c10::kInt, "int32"},
                                        {c10::kShort, "int16"},
                                        {c10::kChar, "int8"},
                                        {c10::kByte, "uint8"},
                                        {c10::kBool, "bool"},
                                        {c10::kUInt16, "uint16"},
                                        {c10::kUInt32, "uint32"},
                                        {c10::kUInt64, "uint64"},
                                        {c10::kComplexHalf, "complex32"},
                                        {c10::kComplexFloat, "complex64"},
                                        {c10::kComplexDouble, "complex128"},
                                        {c10::kQInt8, "qint8"},
                                        {c10::kQUInt8, "quint8"},
                                        {c10::kQInt32, "qint32"},
                                        {c10::kFloat8_e5m2, "float8_e5m2"},
                                        {c10::kFloat8_e4m3fn, "float8_e4m3fn"},
                                        {c10::kFloat8_e5m2fnuz, "float8_e5m2fnuz"},
                                        {c10::kFloat8_e4m3fnuz, "float8_e4m3fnuz"},
                                        {c10::kFloat8_e8m0fnu, "float8_e8m0fnu"},
                                        {c10::kFloat4_e2m1fn_x2, "float4_e2m1fn_x2"}};
const Names<c10::Layout> kLayouts = {
    {c10::kStrided, "strided"},      {c10::kSparse, "sparse_coo"},
    {c10::kSparseCsr, "sparse_csr"}, {c10::kSparseCsc, "sparse_csc"},
    {c10::kSparseBsr, "sparse_bsr"}, {c10::kSparseBsc, "sparse_bsc"},
    {c10::kMkldnn, "_mkldnn"},       {c10::kJagged, "jagged"}};
const Names<c10::MemoryFormat> kFormats = {{c10::MemoryFormat::Contiguous, "contiguous_format"},
                                           {c10::MemoryFormat::Preserve, "preserve_format"},
                                           {c10::MemoryFormat::ChannelsLast, "channels_last"},
                                           {c10::MemoryFormat::ChannelsLast3d, "channels_last_3d"}};

// One of torch's constants, such as torch.float32.
template <class Enum>
py::handle constant(Enum value, Names<Enum> names) {
  static PyObject* known[256];
  PyObject*& kept = known[static_cast<uint8_t>(value)];
  for (auto entry = names.begin(); !kept && entry != names.end(); ++entry) {
    if (entry->first == value) kept = py::detail::of_torch(entry->second).release().ptr();
  }
  TORCH_CHECK_TYPE(kept, value, " has no name in Python");
  return kept;
}

template <class Enum>
std::optional<Enum> constant_of(py::handle value, Names<Enum> names) {
  for (const auto& entry : names) {
    if (constant(entry.first, names).is(value)) return entry.first;
  }
  return {};
}

bool is_a(py::handle value, py::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

AtenTensorHandle new_handle(const at::Tensor& tensor) {
  AtenTensorHandle made;
  KEEL_SHIM(aoti_torch_new_tensor_handle, tensor.handle(), &made);
  return made;
}

}  // namespace

// torch 2.14 brought shims for these two. Before it, AOTInductor's capsules do the same.
std::optional<at::Tensor> Python<at::Tensor>::load(py::handle value, bool) {
  static auto* shim =
      find_shim<AOTITorchError(void*, AtenTensorHandle*)>("torch_tensor_from_pyobject");
  if (!is_a(value, KEEL_TORCH("Tensor"))) return {};
  AtenTensorHandle made;
  if (shim) {
    if (shim(value.ptr(), &made)) shim_failed("torch_tensor_from_pyobject");
  } else {
    const py::object capsule =
        call_object(KEEL_TORCH("_C._aoti.unsafe_alloc_void_ptr_from_tensor"), value);
    made = static_cast<AtenTensorHandle>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  }
  return at::Tensor::adopt(made);
}

py::object Python<at::Tensor>::cast(const at::Tensor& value) {
  static auto* shim =
      find_shim<AOTITorchError(AtenTensorHandle, void*, void**)>("torch_tensor_to_pyobject");
  if (!value.defined()) return py::none();
  if (shim) {
    void* made;
    if (shim(value.handle(), nullptr, &made)) shim_failed("torch_tensor_to_pyobject");
    return checked(static_cast<PyObject*>(made));
  }
  // Despite its name, the function for a single tensor doesn't free the handle.
  const py::object capsule = checked(PyCapsule_New(new_handle(value), nullptr, nullptr));
  const py::object tensors =
      call_object(KEEL_TORCH("_C._aoti.alloc_tensors_by_stealing_from_void_ptrs"),
                  checked(PyTuple_Pack(1, capsule.ptr())));
  return checked(PySequence_GetItem(tensors.ptr(), 0));
}

std::optional<at::Generator> Python<at::Generator>::load(py::handle value, bool) {
  if (!is_a(value, KEEL_TORCH("Generator"))) return {};
  return at::Generator(py::object(value));
}

py::object Python<at::Generator>::cast(const at::Generator& value) {
  return value.defined() ? value.python() : py::none();
}

std::optional<c10::Device> Python<c10::Device>::load(py::handle value, bool) {
  if (!is_a(value, KEEL_TORCH("device"))) return {};
  return c10::Device(str(value));
}

py::object Python<c10::Device>::cast(const c10::Device& value) {
  if (value == c10::kCPU) return py::object(KEEL_ONCE(KEEL_TORCH("device")("cpu")));
  return call_object(KEEL_TORCH("device"), py::str(value.str()));
}

#define KEEL_CONSTANTS(Enum, names)                                \
  std::optional<Enum> Python<Enum>::load(py::handle value, bool) { \
    return constant_of(value, names);                              \
  }                                                                \
  py::object Python<Enum>::cast(const Enum& value) { return py::object(constant(value, names)); }
KEEL_CONSTANTS(c10::ScalarType, kDtypes)
KEEL_CONSTANTS(c10::Layout, kLayouts)
KEEL_CONSTANTS(c10::MemoryFormat, kFormats)

std::optional<c10::Scalar> Python<c10::Scalar>::load(py::handle value, bool convert) {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (PyComplex_Check(value.ptr())) return Python<c10::complex<double>>::load(value, false);
  if (auto whole = Python<int64_t>::load(value, false)) return whole;
  return Python<double>::load(value, convert);
}

py::object Python<c10::Scalar>::cast(const c10::Scalar& value) {
  return to_python(value.variant());
}

template <>
StableIValue ByHandle<at::Tensor>::box(const at::Tensor& value) {
  return reinterpret_cast<StableIValue>(new_handle(value));
}

template <>
at::Tensor ByHandle<at::Tensor>::unbox(StableIValue boxed) {
  return at::Tensor::adopt(reinterpret_cast<AtenTensorHandle>(boxed));
}

template <>
StableIValue ByHandle<c10::Device>::box(const c10::Device& value) {
  return uint64_t(value.type()) << 32 | uint32_t(int32_t{value.index()});
}

template <>
c10::Device ByHandle<c10::Device>::unbox(StableIValue boxed) {
  return {c10::DeviceType(boxed >> 32), c10::DeviceIndex(boxed)};
}

template <>
StableIValue ByHandle<std::string>::box(const std::string& value) {
  StringHandle made;
  KEEL_SHIM(torch_new_string_handle, value.data(), value.size(), &made);
  return reinterpret_cast<StableIValue>(made);
}

template <>
std::string ByHandle<std::string>::unbox(StableIValue boxed) {
  const auto handle = reinterpret_cast<StringHandle>(boxed);
  const char* text;
  size_t size;
  KEEL_SHIM(torch_string_c_str, handle, &text);
  KEEL_SHIM(torch_string_length, handle, &size);
  std::string value(text, size);
  KEEL_SHIM(torch_delete_string, handle);
  return value;
}

StableIValue box_list(const std::vector<StableIValue>& items) {
  StableListHandle made;
  KEEL_SHIM(torch_new_list_reserve_size, items.size(), &made);
  for (StableIValue item : items) KEEL_SHIM(torch_list_push_back, made, item);
  return reinterpret_cast<StableIValue>(made);
}

std::vector<StableIValue> unbox_list(StableIValue boxed) {
  const auto handle = reinterpret_cast<StableListHandle>(boxed);
  size_t size;
  KEEL_SHIM(torch_list_size, handle, &size);
  std::vector<StableIValue> items(size);
  for (size_t i = 0; i < size; ++i) KEEL_SHIM(torch_list_get_item, handle, i, &items[i]);
  KEEL_SHIM(torch_delete_list, handle);
  return items;
}

}  // namespace keel::compat
