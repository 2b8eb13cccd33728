// Bindings of eigh, cholesky and solve. Their kernels are in the lazy library `linalg`.
#include <algorithm>
#include <tuple>

#include "common/linalg/table.h"
#include "ops/arguments.h"
#include "ops/backend.h"

namespace torchkeel::linalg {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
using Shape = std::vector<int64_t>;

// Python turns an error that opens with this into torch.linalg.LinAlgError.
constexpr const char* kFailed = "linalg failed: ";

// The argument `check`: whether a failed item raises, and under which function's name.
enum Check { kUnchecked, kChecked, kCheckedEx };

// An argument whose batch dimensions have been made one, by a copy if its strides don't allow it.
class Batch {
 public:
  Batch(const Call& call, const Tensor& tensor)
      : tensor_(item_stride(tensor) < 0 ? call.copy(tensor, call.place()) : tensor) {}

  Matrices matrices() const {
    const int64_t rank = tensor_.dim();
    return {input_data(tensor_), item_stride(tensor_), tensor_.stride(rank - 2),
            tensor_.stride(rank - 1)};
  }

 private:
  // -1 if no one stride steps through the whole batch.
  static int64_t item_stride(const Tensor& tensor) {
    int64_t stride = 0, inner = 1;
    for (int64_t dim = tensor.dim() - 3; dim >= 0; inner *= tensor.size(dim--)) {
      if (tensor.size(dim) <= 1) continue;
      if (inner == 1) stride = tensor.stride(dim);
      if (tensor.stride(dim) != stride * inner) return -1;
    }
    return stride;
  }

  Tensor tensor_;
};

const Tensor& checked_square(const Call& call, const Tensor& a) {
  require_family(call, "linalg");
  const int64_t rank = a.dim();
  KEEL_CHECK(rank >= 2, call.op(), ": The input tensor A must have at least 2 dimensions, found ",
             describe(a.sizes()), ".");
  KEEL_CHECK(a.size(rank - 2) == a.size(rank - 1), call.op(),
             ": A must be batches of square matrices, but they are ", a.size(rank - 2), " by ",
             a.size(rank - 1), " matrices.");
  const ScalarType type = a.scalar_type();
  KEEL_CHECK(type == ScalarType::Float || type == ScalarType::Double, keel::kUnsupported, call.op(),
             ": A must be float32, float64 or complex, found ", describe(type),
             ". Convert it with .float().");
  return a;
}

// What the three ops share: the matrix A, outputs of its batch shape, and `info`.
class Job {
 public:
  Job(const char* op, const Tensor& a)
      : call(op, "A", a),
        a_(call, checked_square(call, a)),
        batch_(a.sizes().slice(0, a.dim() - 2)),
        launch_(call),
        info(call.empty(batch_, ScalarType::Int)),
        problem{dtype_of(call, "A", a), info.numel(), a.size(a.dim() - 1), a_.matrices(),
                static_cast<int32_t*>(info.data_ptr())} {}

  Shape shaped(std::initializer_list<int64_t> inner) const {
    Shape shape(batch_.size() + inner.size());
    std::copy(inner.begin(), inner.end(), std::copy(batch_.begin(), batch_.end(), shape.begin()));
    return shape;
  }

  // A new column-major matrix of n rows for each item.
  Tensor matrices(int64_t cols) const { return call.empty_by_columns(shaped({problem.n, cols})); }

  // Runs the kernel. If `check` is set, waits for it, and raises what `explain` makes of the first
  // failed item's code.
  template <class Function, class P>
  void run(Function Table::* kernel, const P& p, bool check, std::string (*explain)(int)) const {
    if (p.batch == 0) return;
    if (p.n == 0) {
      TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(info.get()));
      return;
    }
    if (check) lazy::linalg->require_waiting(launch_.context());
    (lazy::linalg.get()->*kernel)(p, launch_.context());
    bool failed = false;
    if (check) lazy::linalg->any_failed(p, launch_.context(), &failed);
    if (!failed) return;
    const Tensor host = on_host(call, info);
    const auto* codes = static_cast<const int32_t*>(host.const_data_ptr());
    const int64_t item = std::find_if(codes, codes + p.batch, [](int c) { return c != 0; }) - codes;
    keel::fail(kFailed, call.op(), ": ",
               batch_.empty() ? "" : keel::concat("(Batch element ", item, "): "),
               explain(codes[item]));
  }

  const Call call;

 private:
  const Batch a_;
  const keel::Sizes batch_;  // of the caller's A
  Launch launch_;

 public:
  const Tensor info;
  const Problem problem;
};

// The messages open with torch's words, which callers are known to match.
std::string explain_eigh(int code) {
  if (code == EighProblem::kNotFinite) {
    return "The algorithm failed to converge because the input matrix holds NaN or infinity.";
  }
  return keel::concat("The algorithm failed to converge (error code: ", code, "). Try float64.");
}

std::string explain_cholesky(int order) {
  return keel::concat(
      "The factorization could not be completed because the input is not positive-definite (the "
      "leading minor of order ",
      order, " is not positive-definite).");
}

std::string explain_solve(int) { return "The solver failed because the input matrix is singular."; }

Pair eigh(const Tensor& a, bool with_vectors) {
  const Job job(with_vectors ? "linalg.eigh" : "linalg.eigvalsh", a);
  Tensor values = job.call.empty(job.shaped({job.problem.n}));
  Tensor vectors = job.matrices(with_vectors ? job.problem.n : 0);
  const EighProblem p{job.problem, values.data_ptr(), with_vectors ? vectors.data_ptr() : nullptr};
  job.run(&Table::eigh, p, true, explain_eigh);
  return {std::move(values), std::move(vectors)};
}

Pair cholesky(const Tensor& a, int64_t check) {
  const Job job(check == kChecked ? "linalg.cholesky" : "linalg.cholesky_ex", a);
  Tensor factor = job.matrices(job.problem.n);
  const CholeskyProblem p{job.problem, factor.data_ptr()};
  job.run(&Table::cholesky, p, check != kUnchecked, explain_cholesky);
  return {std::move(factor), job.info};
}

Pair solve(const Tensor& a, const Tensor& b, int64_t check) {
  // Before the job, which selects A's device: a B on a GPU brings an A on the CPU to that backend.
  const char* op = check == kChecked ? "linalg.solve" : "linalg.solve_ex";
  Call(op, "A", a).check_alike("B", b);
  const Job job(op, a);
  KEEL_CHECK(
      b.dim() == a.dim() && b.sizes().slice(0, b.dim() - 1).equals(job.shaped({job.problem.n})),
      job.call.op(), ": B must have A's batch shape and rows, found ", describe(b.sizes()),
      " beside ", describe(a.sizes()), ". torchkeel.linalg broadcasts them.");
  const int64_t sides = b.size(b.dim() - 1);
  Tensor x = job.matrices(sides);
  const Batch right(job.call, b);
  const SolveProblem p{job.problem, sides, right.matrices(), x.data_ptr()};
  job.run(&Table::solve, p, check != kUnchecked, explain_solve);
  return {std::move(x), job.info};
}

// For `doctor`. Returns the library's path, which is empty if it is linked in.
std::string load(const Tensor&) {
  lazy::linalg.get();
  return lazy::linalg.path();
}

}  // namespace

#if defined(KEEL_BACKEND_CPU)
STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, m) {
  m.def("linalg_eigh(Tensor A, bool vectors) -> (Tensor, Tensor)");
  m.def("linalg_cholesky(Tensor A, int check) -> (Tensor, Tensor)");
  m.def("_linalg_cholesky(Tensor A, int check) -> (Tensor, Tensor)");  // with no autograd
  m.def("linalg_solve(Tensor A, Tensor B, int check) -> (Tensor, Tensor)");
  m.def("_load_linalg(Tensor like) -> str");
}
#endif

KEEL_LIBRARY_IMPL(torchkeel, m) {
  m.impl("linalg_eigh", TORCH_BOX(&eigh));
  m.impl("linalg_cholesky", TORCH_BOX(&cholesky));
  m.impl("_linalg_cholesky", TORCH_BOX(&cholesky));
  m.impl("linalg_solve", TORCH_BOX(&solve));
  m.impl("_load_linalg", TORCH_BOX(&load));
}

}  // namespace torchkeel::linalg
