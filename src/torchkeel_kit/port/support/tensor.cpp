// The methods of a tensor that are no operator.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include "support.h"

namespace at {
namespace {

using keel::compat::BelowPython;
using keel::compat::to_python;

template <class R, class... A>
R call_in_python(const Tensor& self, const char* method, const A&... arguments) {
  BelowPython below;
  const std::vector<py::object> given{to_python(arguments)...};
  return py::detail::call(to_python(self).attr(method).ptr(), given).cast<R>();
}

py::tuple as_key(ArrayRef<indexing::TensorIndex> indices) {
  TORCH_CHECK(!indices.empty(),
              "Passing an empty index list to Tensor::index() is not valid syntax");
  std::vector<py::object> parts;
  for (const auto& index : indices) parts.push_back(index.value);
  return keel::compat::make_tuple(parts);
}

template <class Value>
Tensor& set_item(const Tensor& self, ArrayRef<indexing::TensorIndex> indices, const Value& value) {
  call_in_python<void>(self, "__setitem__", as_key(indices), value);
  return const_cast<Tensor&>(self);
}

// Whether its dimensions, from the fastest, fill memory in that order.
bool is_dense_in(const Tensor& tensor, IntArrayRef order) {
  int64_t expected = 1;
  for (int64_t d : order) {
    if (tensor.size(d) != 1 && tensor.stride(d) != expected) return false;
    expected *= tensor.size(d);
  }
  return true;
}

}  // namespace

Tensor Tensor::adopt(AtenTensorHandle owned) {
  Tensor made;
  made.handle_ = owned;
  if (!made.read(aoti_torch_is_defined, "dim")) made.reset();
  return made;
}

AtenTensorHandle Tensor::undefined() {
  static const AtenTensorHandle shared = [] {
    AtenTensorHandle made;
    KEEL_SHIM(aoti_torch_new_uninitialized_tensor, &made);
    return made;
  }();
  return shared;
}

void Tensor::explain(const char* method, optional<int64_t> argument) const {
  TORCH_CHECK(defined(), method, "() was called on an undefined tensor");
  argument ? call_in_python<void>(*this, method, *argument) : call_in_python<void>(*this, method);
  keel::compat::shim_failed(method);
}

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format == MemoryFormat::ChannelsLast) return dim() == 4 && is_dense_in(*this, {1, 3, 2, 0});
  if (format == MemoryFormat::ChannelsLast3d)
    return dim() == 5 && is_dense_in(*this, {1, 4, 3, 2, 0});
  return is_contiguous();
}

bool Tensor::is_non_overlapping_and_dense() const {
  std::vector<int64_t> order(dim());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return stride(a) < stride(b); });
  return is_contiguous() || is_dense_in(*this, order);
}

MemoryFormat Tensor::suggest_memory_format() const {
  if (dim() != 4 && dim() != 5) return MemoryFormat::Contiguous;
  BelowPython below;
  return keel::compat::ask_torch<MemoryFormat>("_prims_common.suggest_memory_format", *this);
}

Tensor Tensor::contiguous(MemoryFormat format) const {
  return is_contiguous(format) ? *this : clone(format);
}

bool Tensor::is_same(const Tensor& other) const { return to_python(*this).is(to_python(other)); }

bool Tensor::is_alias_of(const Tensor& other) const {
  return keel::compat::ask_torch<bool>("_C._is_alias_of", *this, other);
}

Scalar Tensor::item() const {
  const ScalarType type = scalar_type();
  if (numel() == 1) {
    if (type == kBool) return read(aoti_torch_item_bool, "item");
    if (isFloatingType(type)) return read(aoti_torch_item_float64, "item");
    if (isIntegralType(type)) return read(aoti_torch_item_int64, "item");
  }
  return call_in_python<Scalar>(*this, "item");
}

// The commonest call with a Scalar has a shim, which takes a double.
Tensor& Tensor::fill_(const Scalar& value) const {
  constexpr double kExact = int64_t{1} << 53;
  const bool fits =
      value.isFloatingPoint() || (!value.isComplex() && std::abs(value.toDouble()) < kExact);
  // Unlike a double, a negative integer may wrap round in an unsigned type.
  const bool alike = fits && (value.toDouble() >= 0 || scalar_type() != kByte);
  if (!alike || aoti_torch_aten_fill__Scalar(handle(), value.toDouble())) {
    call_in_python<void>(*this, "fill_", value);
  }
  return const_cast<Tensor&>(*this);
}

Tensor Tensor::index(ArrayRef<indexing::TensorIndex> indices) const {
  return call_in_python<Tensor>(*this, "__getitem__", as_key(indices));
}

Tensor Tensor::index(Indices indices) const {
  return index(ArrayRef<indexing::TensorIndex>(indices));
}

Tensor& Tensor::index_put_(ArrayRef<indexing::TensorIndex> indices, const Tensor& value) const {
  return set_item(*this, indices, value);
}

Tensor& Tensor::index_put_(ArrayRef<indexing::TensorIndex> indices, const Scalar& value) const {
  return set_item(*this, indices, value);
}

Tensor& Tensor::index_put_(Indices indices, const Tensor& value) const {
  return set_item(*this, indices, value);
}

Tensor& Tensor::index_put_(Indices indices, const Scalar& value) const {
  return set_item(*this, indices, value);
}

bool Tensor::requires_grad() const {
  if (!defined() || !(is_floating_point() || is_complex())) return false;
  BelowPython below;
  return keel::compat::attribute(to_python(*this), KEEL_NAME("requires_grad")).is(Py_True);
}

Tensor Tensor::grad() const {
  BelowPython below;
  return to_python(*this).attr("grad").cast<optional<Tensor>>().value_or(Tensor());
}

void Tensor::backward(const Tensor& gradient, optional<bool> retain_graph,
                      bool create_graph) const {
  const py::gil_scoped_release for_autograd_threads;
  call_in_python<void>(*this, "backward", gradient, retain_graph, create_graph);
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return tensor.defined() ? out << to_python(tensor) : out << "[ Tensor (undefined) ]";
}

indexing::TensorIndex::TensorIndex(const Slice& slice)
    : value(py::detail::builtin("slice")(slice.bounds[0], slice.bounds[1], slice.bounds[2])) {}

Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides,
                 const std::function<void(void*)>& deleter, const TensorOptions& options) {
  TORCH_CHECK(sizes.size() == strides.size(), "from_blob needs as many strides as sizes");
  const auto dtype = int32_t(options.dtype().toScalarType()),
             device = int32_t(options.device().type());
  using Release = std::function<void()>;
  auto* release = deleter ? new Release([deleter, data] { deleter(data); }) : nullptr;
  static constexpr auto run = [](void*, void* kept) {
    (*std::unique_ptr<Release>(static_cast<Release*>(kept)))();
  };
  // torch 2.11 brought this one, which takes a deleter.
  static auto* shim = keel::compat::find_shim<AOTITorchError(
      void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t,
      AtenTensorHandle*, int32_t, const uint8_t*, int64_t, void (*)(void*, void*), void*)>(
      "torch_from_blob");
  AtenTensorHandle handle;
  if (release && shim) {
    KEEL_SHIM(shim, data, sizes.size(), sizes.data(), strides.data(), 0, dtype, device,
              options.device_index(), &handle, int32_t(kStrided), nullptr, 0, run, release);
  } else {
    KEEL_SHIM(aoti_torch_create_tensor_from_blob, data, sizes.size(), sizes.data(), strides.data(),
              0, dtype, device, options.device_index(), &handle);
  }
  Tensor made = Tensor::adopt(handle);
  if (release && !shim) {
    // A storage keeps its Python object, and so that one's attributes, for as long as it lives.
    keel::compat::Gil gil;
    auto destroy = [](PyObject* owner) { run(nullptr, PyCapsule_GetPointer(owner, nullptr)); };
    call_in_python<py::object>(made, "untyped_storage").attr("_keel_owner") =
        keel::compat::checked(PyCapsule_New(release, nullptr, destroy));
  }
  return keel::compat::with_options(std::move(made), options);
}

Tensor from_blob(void* data, IntArrayRef sizes, const std::function<void(void*)>& deleter,
                 const TensorOptions& options) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t d = sizes.size(); d-- > 1;)
    strides[d - 1] = strides[d] * std::max<int64_t>(sizes[d], 1);
  return from_blob(data, sizes, strides, deleter, options);
}

}  // namespace at

namespace keel::compat {

Literal::Literal(std::initializer_list<Literal> rows) : Literal() {
  std::vector<at::Tensor> parts;
  for (const Literal& row : rows) parts.push_back(row.values_);
  if (!parts.empty()) values_ = at::stack(parts);
}

at::Tensor Literal::make(const c10::TensorOptions& options, bool as_in_python) const {
  c10::ScalarType type = values_.scalar_type();
  if (as_in_python && type == c10::kInt) type = c10::kLong;
  if (as_in_python && (type == c10::kFloat || type == c10::kDouble)) {
    type = c10::get_default_dtype_as_scalartype();
  }
  return with_options(values_.to(options.has_dtype() ? options : options.dtype(type)), options);
}

}  // namespace keel::compat
