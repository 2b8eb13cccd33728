// Bindings of grouped_mm, grouped_bmm and grouped_outer.
#include <torch/csrc/stable/ops.h>

#include "ops/backend.h"
#include "ops/scales.h"

namespace torchkeel {
namespace {

using Ragged = GroupedProblem::Ragged;

// Which dimension of a tensor plays which part. kAbsent: it has none such.
constexpr int kAbsent = -1;
struct Dims {
  int group, batch, row, col;
};

struct Argument {
  const char* name;
  const Tensor& tensor;
  Dims dims;

  int64_t size(int dim) const { return dim == kAbsent ? 1 : tensor.size(dim); }
};

GroupedProblem::Operand operand(void* data, const Tensor& tensor, Dims dims) {
  auto outer = [&](int dim) { return dim == kAbsent ? 0 : tensor.stride(dim); };
  return {data, outer(dims.group), outer(dims.batch), stride_or_one(tensor, dims.row),
          stride_or_one(tensor, dims.col)};
}

void check_match(const Call& call, const char* what, const Argument& a, int a_dim,
                 const Argument& b, int b_dim) {
  KEEL_CHECK(a.size(a_dim) == b.size(b_dim), call.op(), ": ", a.name, " ",
             describe(a.tensor.sizes()), " and ", b.name, " ", describe(b.tensor.sizes()),
             " must agree on ", what, ", found ", a.size(a_dim), " and ", b.size(b_dim), ".");
}

// `tensor` if its dimension `dim` has stride 1, else a copy of the same shape in which it has.
Tensor along(const Call& call, const Tensor& tensor, int dim) {
  if (dim == tensor.dim() - 1 || Call::has_unit_stride(tensor, dim)) {
    return call.with_unit_stride(tensor, dim);
  }
  auto swapped = [dim](const Tensor& t) { return torch::stable::transpose(t, dim, t.dim() - 1); };
  return swapped(call.copy(swapped(tensor), call.place()));
}

// A product that is ready for a kernel, unless `out` is empty. It keeps the operands' copies.
struct Product {
  Tensor out, left, right;
  GroupedProblem p;

  bool has_work() const { return out.numel() > 0; }
};

// `dtype` is the result's.
Product prepare(const Call& call, DType dtype, Ragged ragged, const Argument& a, const Argument& b,
                const Tensor& offs) {
  const bool ragged_m = ragged == Ragged::kM, batched = a.dims.batch != kAbsent;
  check_index_tensor(call, "offs", offs, 1, "[groups]");
  check_match(call, "the batch size", a, a.dims.batch, b, b.dims.batch);
  check_match(call, ragged_m ? "k" : "the number of rows", a, a.dims.col, b, b.dims.row);
  if (ragged_m) check_match(call, "the number of groups", b, b.dims.group, {"offs", offs, {}}, 0);

  GroupedProblem p{dtype, ragged, as_indices(offs), offs.size(0)};
  p.batch = a.size(a.dims.batch);
  p.m = a.size(a.dims.row), p.n = b.size(b.dims.col), p.k = a.size(a.dims.col);
  check_offsets(call, "offs", offs, p.rows());

  Dims out_dims{};
  Tensor out = [&] {
    if (ragged_m) {
      out_dims = batched ? Dims{kAbsent, 1, 0, 2} : Dims{kAbsent, kAbsent, 0, 1};
      return batched ? call.empty({p.m, p.batch, p.n}) : call.empty({p.m, p.n}, scalar_type(dtype));
    }
    out_dims = batched ? Dims{0, 1, 2, 3} : Dims{0, kAbsent, 1, 2};
    return batched ? call.empty({p.groups, p.batch, p.m, p.n}) : call.empty({p.groups, p.m, p.n});
  }();
  if (out.numel() == 0) return {out, a.tensor, b.tensor, p};

  // Kernels take rows whose elements are adjacent, and weights stored either way round.
  const bool b_along_k = ragged_m && Call::has_unit_stride(b.tensor, b.dims.row);
  Tensor left = along(call, a.tensor, ragged_m ? a.dims.col : a.dims.row);
  Tensor right = b_along_k ? b.tensor : along(call, b.tensor, b.dims.col);
  p.a = operand(input_data(left), left, a.dims);
  p.b = operand(input_data(right), right, b.dims);
  p.c = operand(out.data_ptr(), out, out_dims);
  return {std::move(out), std::move(left), std::move(right), p};
}

Product prepare(const Call& call, Ragged ragged, const Argument& a, const Argument& b,
                const Tensor& offs) {
  require_family(call, "grouped_gemm");
  // A type that no kernel takes is the cause, and not that the two differ.
  const DType dtype = dtype_of(call, a.name, a.tensor);
  dtype_of(call, b.name, b.tensor);
  call.check_alike(b.name, b.tensor);
  return prepare(call, dtype, ragged, a, b, offs);
}

Tensor run(const Call& call, Ragged ragged, const Argument& a, const Argument& b,
           const Tensor& offs) {
  Product product = prepare(call, ragged, a, b, offs);
  const Launch launch(call);
  if (product.has_work()) backend::grouped_gemm(product.p, launch.context());
  return std::move(product.out);
}

// `dims` are those of the scale. Of each, it has one element for all, one for each, or one for each
// block; `forms` says so in words.
Encoding encoding_of(const Call& call, const Argument& operand, const char* name,
                     const std::optional<Tensor>& scale, Dims dims, const char* forms) {
  const ByteType bytes = byte_type_of(operand.tensor);
  const ScalarType type = operand.tensor.scalar_type();
  if (!check_scale(call, name, scale, operand.name, type, bytes != ByteType::kNone)) {
    return {bytes, dtype_of(call, operand.name, operand.tensor)};
  }
  auto axis = [&](int dim, int of_operand, bool has_blocks) -> Encoding::Axis {
    const int64_t size = dim == kAbsent || dim >= scale->dim() ? 1 : scale->size(dim);
    const int64_t whole = operand.size(of_operand), blocks = ceil_div(whole, 1 << kScaleBlockShift);
    KEEL_CHECK(scale->dim() <= operand.tensor.dim() &&
                   (size == 1 || size == whole || (has_blocks && size == blocks)),
               call.op(), ": ", name, " has shape ", describe(scale->sizes()), ", but for ",
               operand.name, " ", describe(operand.tensor.sizes()), " must be ", forms, ".");
    return {size == 1 ? 0 : scale->stride(dim), size == whole ? 0 : kScaleBlockShift};
  };
  return {bytes,
          {},
          static_cast<const float*>(input_data(*scale)),
          axis(dims.group, operand.dims.group, false).stride,
          axis(dims.row, operand.dims.row, operand.dims.group != kAbsent),
          axis(dims.col, operand.dims.col, true)};
}

Tensor grouped_mm_scaled(const Tensor& x, const Tensor& w, const Tensor& offs,
                         std::optional<Tensor> x_scale, std::optional<Tensor> w_scale,
                         ScalarType out_type) {
  const Call call("grouped_mm", "x", x);
  for (const char* family : {"grouped_gemm", kBytesFamily}) require_family(call, family);
  call.check_rank("x", x, 2, "[rows, k] where w has 8 bits");
  call.check_rank("w", w, 3, "[groups, k, n] where it has 8 bits");
  call.check_device("w", w);
  const Argument left{"x", x, {kAbsent, kAbsent, 0, 1}}, right{"w", w, {0, kAbsent, 1, 2}};
  const Dims of_w = w_scale && w_scale->dim() == 2 ? Dims{0, kAbsent, kAbsent, 1} : right.dims;
  const Encoding a = encoding_of(call, left, "x_scale", x_scale, left.dims,
                                 "[rows], or [rows, k / 128] rounded up");
  const Encoding b = encoding_of(call, right, "w_scale", w_scale, of_w,
                                 "[groups], [groups, n], or [groups, k / 128, n / 128] rounded up");
  KEEL_CHECK(w_scale, call.op(), ": x is ", describe(x.scalar_type()), " but w is ",
             describe(w.scalar_type()), ". Activations of 8 bits need weights of 8 bits.");
  const bool is_narrow = out_type == ScalarType::Half || out_type == ScalarType::BFloat16;
  KEEL_CHECK((is_narrow || out_type == ScalarType::Float) && (x_scale || a.dtype != DType::kFp64),
             keel::kUnsupported, call.op(), ": w is ", describe(w.scalar_type()),
             ", so x and the result must be float32 or narrower. Convert x with .float().");
  const DType dtype = out_type == ScalarType::Half ? DType::kFp16
                      : is_narrow                  ? DType::kBf16
                                                   : DType::kFp32;
  const Product product = prepare(call, dtype, Ragged::kM, left, right, offs);
  const Launch launch(call);
  if (product.has_work()) backend::grouped_gemm(ScaledProblem{product.p, a, b}, launch.context());
  return product.out;
}

Tensor grouped_mm(const Tensor& x, const Tensor& w, const Tensor& offs) {
  const Call call("grouped_mm", "x", x);
  call.check_rank("x", x, 2, "[rows, k], or [k, rows] for a weight gradient");
  const Argument left{"x", x, {kAbsent, kAbsent, 0, 1}};
  if (w.dim() == 2) return run(call, Ragged::kK, left, {"w", w, {kAbsent, kAbsent, 0, 1}}, offs);
  call.check_rank("w", w, 3, "[groups, k, n], or [rows, n] for a weight gradient");
  return run(call, Ragged::kM, left, {"w", w, {0, kAbsent, 1, 2}}, offs);
}

Tensor grouped_bmm(const Tensor& x, const Tensor& w, const Tensor& offs) {
  const Call call("grouped_bmm", "x", x);
  call.check_rank("x", x, 3, "[rows, batch, k]");
  call.check_rank("w", w, 4, "[groups, batch, m, k]");
  return run(call, Ragged::kM, {"x", x, {kAbsent, 1, 0, 2}}, {"w", w, {0, 1, 3, 2}}, offs);
}

Tensor grouped_outer(const Tensor& a, const Tensor& b, const Tensor& offs) {
  const Call call("grouped_outer", "a", a);
  call.check_rank("a", a, 3, "[rows, batch, m]");
  call.check_rank("b", b, 3, "[rows, batch, k]");
  return run(call, Ragged::kK, {"a", a, {kAbsent, 1, 2, 0}}, {"b", b, {kAbsent, 1, 0, 2}}, offs);
}

// The gradients of x and of w.
std::tuple<Tensor, Tensor> grouped_bmm_backward(const Tensor& grad, const Tensor& x,
                                                const Tensor& w, const Tensor& offs) {
  const Call call("the gradient of grouped_bmm", "grad", grad);
  call.check_rank("grad", grad, 3, "[rows, batch, m]");
  call.check_rank("x", x, 3, "[rows, batch, k]");
  call.check_rank("w", w, 4, "[groups, batch, m, k]");
  const Argument inputs{"x", x, {kAbsent, 1, 0, 2}}, weights{"w", w, {0, 1, 2, 3}};
  check_match(call, "k", inputs, 2, weights, 3);
  const Product of_x = prepare(call, Ragged::kM, {"grad", grad, inputs.dims}, weights, offs);
  const Product of_w =
      prepare(call, Ragged::kK, {"grad", of_x.left, {kAbsent, 1, 2, 0}}, inputs, offs);
  const Launch launch(call);
  if (!(of_x.has_work() && of_w.has_work() &&
        backend::grouped_gradients(of_x.p, of_w.p, launch.context()))) {
    for (const Product* product : {&of_x, &of_w}) {
      if (product->has_work()) backend::grouped_gemm(product->p, launch.context());
    }
  }
  return {of_x.out, of_w.out};
}

}  // namespace

// The CPU library is always loaded, and first, so it defines the schemas for every backend.
#if defined(KEEL_BACKEND_CPU)
STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, m) {
  m.def("grouped_mm(Tensor x, Tensor w, Tensor offs) -> Tensor");
  m.def(
      "grouped_mm_scaled(Tensor x, Tensor w, Tensor offs, Tensor? x_scale, Tensor? w_scale, "
      "ScalarType out_dtype) -> Tensor");
  m.def("grouped_bmm(Tensor x, Tensor w, Tensor offs) -> Tensor");
  m.def("grouped_outer(Tensor a, Tensor b, Tensor offs) -> Tensor");
  m.def("grouped_bmm_backward(Tensor grad, Tensor x, Tensor w, Tensor offs) -> (Tensor, Tensor)");
}
#endif

KEEL_LIBRARY_IMPL(torchkeel, m) {
  m.impl("grouped_mm", TORCH_BOX(&grouped_mm));
  m.impl("grouped_mm_scaled", TORCH_BOX(&grouped_mm_scaled));
  m.impl("grouped_bmm", TORCH_BOX(&grouped_bmm));
  m.impl("grouped_outer", TORCH_BOX(&grouped_outer));
  m.impl("grouped_bmm_backward", TORCH_BOX(&grouped_bmm_backward));
}

}  // namespace torchkeel
