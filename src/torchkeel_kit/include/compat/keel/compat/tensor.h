// at::Tensor: a handle of the stable ABI, with torch's methods.
#pragma once

#include <keel/compat/object.h>
#include <keel/compat/options.h>
#include <torch/headeronly/core/TensorAccessor.h>

namespace at {

class Tensor;
using TensorBase = Tensor;
using TensorList = ArrayRef<Tensor>;
using ITensorListRef = TensorList;

namespace indexing {
struct TensorIndex;
}

using torch::headeronly::DefaultPtrTraits;
#ifdef __CUDACC__
using torch::headeronly::RestrictPtrTraits;
#endif

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t>
using TensorAccessor = torch::headeronly::HeaderOnlyTensorAccessor<T, N, Traits, I>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t>
using GenericPackedTensorAccessor =
    torch::headeronly::HeaderOnlyGenericPackedTensorAccessor<T, N, Traits, I>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<T, N, Traits, I>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;

// A torch.Generator.
class Generator {
 public:
  Generator() = default;
  explicit Generator(pybind11::object python) : python_(std::move(python)) {}
  bool defined() const { return bool(python_); }
  const pybind11::object& python() const { return python_; }
  Device device() const;
  uint64_t current_seed() const;
  void set_current_seed(uint64_t seed);
  // One for all generators.
  static std::mutex& mutex();

 private:
  pybind11::object python_;
};

// What Tensor::type() gives.
class DeprecatedTypeProperties {
 public:
  explicit DeprecatedTypeProperties(TensorOptions options) : options_(options) {}
  ScalarType scalarType() const { return options_.dtype().toScalarType(); }
  DeviceType device_type() const { return options_.device().type(); }
  bool is_cuda() const { return device_type() == kCUDA; }
  bool is_sparse() const { return options_.layout() == kSparse; }
  TensorOptions options() const { return options_.device(device_type()); }
  operator TensorOptions() const { return options(); }
  std::string toString() const { return str(DeviceTypeName(device_type()), scalarType(), "Type"); }
  bool operator==(const DeprecatedTypeProperties& o) const {
    return options_.type_equal(o.options_);
  }
  bool operator!=(const DeprecatedTypeProperties& other) const { return !(*this == other); }
  friend std::ostream& operator<<(std::ostream& out, const DeprecatedTypeProperties& type) {
    return out << type.toString();
  }

 private:
  TensorOptions options_;
};

class Tensor {
 public:
  Tensor() : handle_(nullptr) {}
  Tensor(const Tensor& other) {
    if (other.handle_) KEEL_SHIM(aoti_torch_new_tensor_handle, other.handle_, &handle_);
  }
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }
  Tensor& operator=(const Tensor& other) & { return *this = Tensor(other); }
  Tensor& operator=(Tensor&& other) & noexcept {
    Tensor taken(std::move(other));
    std::swap(handle_, taken.handle_);
    return *this;
  }
  // Assigning to a view, as in `x[0] = 1`, writes its elements.
  Tensor& operator=(const Scalar& value) && { return fill_(value); }
  Tensor& operator=(const Tensor& other) && { return copy_(other); }
  Tensor& operator=(Tensor&& other) && { return copy_(other); }

  static Tensor adopt(AtenTensorHandle owned);
  // Never null: an undefined tensor has one too.
  AtenTensorHandle handle() const { return C10_LIKELY(handle_) ? handle_ : undefined(); }

  bool defined() const { return handle_; }
  void reset() { *this = Tensor(); }
  int64_t dim() const { return read(aoti_torch_get_dim, "dim"); }
  int64_t ndimension() const { return dim(); }
  int64_t numel() const { return read(aoti_torch_get_numel, "numel"); }
  IntArrayRef sizes() const { return {read(aoti_torch_get_sizes, "size"), size_t(dim())}; }
  IntArrayRef strides() const { return {read(aoti_torch_get_strides, "stride"), size_t(dim())}; }
  int64_t size(int64_t d) const { return along(aoti_torch_get_size, d, "size"); }
  int64_t stride(int64_t d) const { return along(aoti_torch_get_stride, d, "stride"); }
  int64_t storage_offset() const { return read(aoti_torch_get_storage_offset, "storage_offset"); }
  IntArrayRef sym_sizes() const { return sizes(); }
  IntArrayRef sym_strides() const { return strides(); }
  SymInt sym_size(int64_t d) const { return size(d); }
  SymInt sym_stride(int64_t d) const { return stride(d); }
  SymInt sym_numel() const { return numel(); }

  ScalarType scalar_type() const {
    return handle_ ? ScalarType(read(aoti_torch_get_dtype, "dim")) : ScalarType::Undefined;
  }
  caffe2::TypeMeta dtype() const { return caffe2::TypeMeta(scalar_type()); }
  int64_t element_size() const { return elementSize(scalar_type()); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * itemsize(); }
  bool is_floating_point() const { return isFloatingType(scalar_type()); }
  bool is_complex() const { return isComplexType(scalar_type()); }
  bool is_quantized() const { return isQIntType(scalar_type()); }

  Device device() const {
    TORCH_CHECK(handle_, "tensor does not have a device");
    return {device_type(), get_device()};
  }
  DeviceIndex get_device() const { return read(aoti_torch_get_device_index, "get_device"); }
  bool is_cpu() const { return handle_ && device_type() == kCPU; }
  bool is_cuda() const { return handle_ && device_type() == kCUDA; }
  bool is_hip() const { return handle_ && device_type() == kHIP; }
  bool is_meta() const { return handle_ && device_type() == kMeta; }
  bool is_mps() const { return handle_ && device_type() == kMPS; }
  bool is_xpu() const { return handle_ && device_type() == kXPU; }
  Layout layout() const { return Layout(read(aoti_torch_get_layout, "dim")); }
  bool is_sparse() const { return layout() == kSparse; }
  bool is_sparse_csr() const { return layout() == kSparseCsr; }
  bool is_mkldnn() const { return layout() == kMkldnn; }
  TensorOptions options() const { return TensorOptions(dtype()).device(device()).layout(layout()); }
  DeprecatedTypeProperties type() const { return DeprecatedTypeProperties(options()); }
  std::string toString() const { return handle_ ? type().toString() : "UndefinedType"; }

  bool is_contiguous() const { return read(aoti_torch_is_contiguous, "is_contiguous"); }
  bool is_contiguous(MemoryFormat format) const;
  bool is_non_overlapping_and_dense() const;
  MemoryFormat suggest_memory_format() const;
  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  MaybeOwned<Tensor> expect_contiguous() const { return MaybeOwned<Tensor>::owned(contiguous()); }
  bool is_same(const Tensor& other) const;
  bool is_alias_of(const Tensor& other) const;

  void* data_ptr() const { return read(torch_get_mutable_data_ptr, "data_ptr"); }
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return read(torch_get_const_data_ptr, "data_ptr"); }
  template <class T>
  T* data_ptr() const {
    constexpr ScalarType kWanted = CppTypeToScalarType<std::remove_cv_t<T>>::value;
    const ScalarType found = scalar_type();
    TORCH_CHECK(found == kWanted || toUnderlying(found) == kWanted, "expected scalar type ",
                kWanted, " but found ", found);
    return static_cast<T*>(std::is_const_v<T> ? const_cast<void*>(const_data_ptr()) : data_ptr());
  }
  template <class T>
  T* mutable_data_ptr() const {
    return data_ptr<T>();
  }
  template <class T>
  const T* const_data_ptr() const {
    return data_ptr<const T>();
  }
  template <class T>
  T* data() const {
    return data_ptr<T>();
  }

  template <class T, size_t N>
  TensorAccessor<T, N> accessor() const {
    return view_through<TensorAccessor<T, N>, T, N>();
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t>
  GenericPackedTensorAccessor<T, N, Traits, I> generic_packed_accessor() const {
    return view_through<GenericPackedTensorAccessor<T, N, Traits, I>, T, N>();
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t>
  GenericPackedTensorAccessor<T, N, Traits, I> packed_accessor() const {
    return generic_packed_accessor<T, N, Traits, I>();
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor32<T, N, Traits> packed_accessor32() const {
    TORCH_CHECK(numel() <= INT32_MAX, "numel needs to be smaller than int32_t max; otherwise, ",
                "please use packed_accessor64");
    return generic_packed_accessor<T, N, Traits, int32_t>();
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor64<T, N, Traits> packed_accessor64() const {
    return generic_packed_accessor<T, N, Traits, int64_t>();
  }

  Scalar item() const;
  template <class T>
  T item() const {
    return item().to<T>();
  }

  Tensor cpu() const { return to(options().device(kCPU)); }
  Tensor cuda() const { return to(options().device(kCUDA)); }
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor to(caffe2::TypeMeta type, bool non_blocking = false, bool copy = false) const {
    return to(type.toScalarType(), non_blocking, copy);
  }
  Tensor to(Device device, caffe2::TypeMeta type, bool non_blocking = false,
            bool copy = false) const {
    return to(device, type.toScalarType(), non_blocking, copy);
  }
  Tensor& fill_(const Scalar& value) const;

  Tensor operator[](int64_t index) const { return select(0, index); }
  Tensor operator[](const Scalar& index) const {
    TORCH_CHECK_INDEX(index.isIntegral(), "Can only index tensors with integral scalars");
    return select(0, index.toLong());
  }
  Tensor operator[](const Tensor& index) const {
    TORCH_CHECK_INDEX(index.dim() == 0, "Can only index with tensors that are scalars (zero-dim)");
    return (*this)[index.item()];
  }
  using Indices = std::initializer_list<indexing::TensorIndex>;
  Tensor index(ArrayRef<indexing::TensorIndex> indices) const;
  Tensor index(Indices indices) const;
  Tensor& index_put_(ArrayRef<indexing::TensorIndex> indices, const Tensor& value) const;
  Tensor& index_put_(ArrayRef<indexing::TensorIndex> indices, const Scalar& value) const;
  Tensor& index_put_(Indices indices, const Tensor& value) const;
  Tensor& index_put_(Indices indices, const Scalar& value) const;

  bool requires_grad() const;
  const Tensor& set_requires_grad(bool on) const { return requires_grad_(on); }
  Tensor grad() const;
  void backward(const Tensor& gradient = {}, optional<bool> retain_graph = {},
                bool create_graph = false) const;
  Tensor variable_data() const { return data(); }
  Tensor tensor_data() const { return data(); }

  // One for each of torch's operators that is a method.
#include <keel/generated/methods.inc>

 private:
  static AtenTensorHandle undefined();
  // A shim loses its error's text and type, so the method of that name is asked in Python.
  [[noreturn]] void explain(const char* method, optional<int64_t> argument = {}) const;

  template <class T>
  T read(AOTITorchError (*shim)(AtenTensorHandle, T*), const char* method) const {
    T value;
    if (C10_UNLIKELY(shim(handle(), &value))) explain(method);
    return value;
  }
  int64_t along(decltype(aoti_torch_get_size) shim, int64_t d, const char* method) const {
    int64_t value;
    if (C10_UNLIKELY(shim(handle(), d, &value))) explain(method, d);
    return value;
  }
  DeviceType device_type() const {
    return DeviceType(read(aoti_torch_get_device_type, "get_device"));
  }
  template <class Accessor, class T, size_t N>
  Accessor view_through() const {
    TORCH_CHECK(dim() == N, "TensorAccessor expected ", N, " dims but tensor has ", dim());
    return Accessor(data_ptr<T>(), sizes().data(), strides().data());
  }

  AtenTensorHandle handle_ = nullptr;
};

std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace at
