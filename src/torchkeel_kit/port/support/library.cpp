// The extension's own operators.
//
// This runs while the library is being loaded, with the loader's lock held. So it calls only C
// functions of Python: bytecode could hand the GIL to a thread that then waits for that lock.
#include "support.h"

namespace torch {
namespace {

using keel::compat::Gil;

// A boxed kernel is a bare function, so each takes one from a pool.
constexpr size_t kMostKernels = 1024;
using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

std::vector<CppFunction>& kernels() {
  static auto& all = *new std::vector<CppFunction>;
  return all;
}

__attribute__((noinline)) void run_kernel(size_t place, StableIValue* stack, uint64_t arguments) {
  const CppFunction& kernel = kernels()[place];
  TORCH_CHECK(arguments == kernel.arguments, "the operator's schema doesn't match its kernel ",
              kernel.signature());
  // On the way to Python, only the standard library's exceptions keep their kind.
  try {
    kernel.boxed(stack);
  } catch (const c10::ValueError& error) {
    throw std::invalid_argument(error.what());
  } catch (const c10::IndexError& error) {
    throw std::out_of_range(error.what());
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_ValueError)) throw std::invalid_argument(error.what());
    if (error.matches(PyExc_IndexError)) throw std::out_of_range(error.what());
    throw;
  }
}

template <size_t... kPlaces>
constexpr std::array<Boxed, sizeof...(kPlaces)> make_pool(std::index_sequence<kPlaces...>) {
  return {[](StableIValue* stack, uint64_t arguments, uint64_t) {
    run_kernel(kPlaces, stack, arguments);
  }...};
}

// Registrations last as long as their library, which is never freed.
py::handle python_library(const char* kind, const std::string& space, const char* key) {
  return py::detail::of_torch("_C._dispatch_library")(kind, space, key).release();
}

// torch passes some arguments by name, and leaves out those that have their default.
py::object with_every_argument(py::object kernel, const std::string& qualified) {
  return py::cpp_function([=](py::args positional, py::kwargs named) {
    const size_t dot = std::min(qualified.find('.'), qualified.size());
    const py::object op = keel::compat::find_operator(
        qualified.substr(0, dot), qualified.substr(std::min(dot + 1, qualified.size())));
    std::vector<py::object> all;
    for (py::handle argument : op.attr("_schema").attr("arguments")) {
      all.push_back(all.size() < positional.size()
                        ? positional[all.size()]
                        : named.attr("get")(argument.attr("name"), argument.attr("default_value")));
    }
    return py::detail::call(kernel, all);
  });
}

const char* name_of(Tag tag) {
#define KEEL_CASE(name) \
  case Tag::name:       \
    return #name
  switch (tag) {
    KEEL_CASE(cudagraph_unsafe);
    KEEL_CASE(data_dependent_output);
    KEEL_CASE(dynamic_output_shape);
    KEEL_CASE(flexible_layout);
    KEEL_CASE(inplace_view);
    KEEL_CASE(maybe_aliasing_or_mutating);
    KEEL_CASE(needs_contiguous_strides);
    KEEL_CASE(needs_exact_strides);
    KEEL_CASE(needs_fixed_stride_order);
    KEEL_CASE(nondeterministic_bitwise);
    KEEL_CASE(nondeterministic_seeded);
    KEEL_CASE(pointwise);
    KEEL_CASE(pt2_compliant_tag);
    default:  // It only sorts torch's own operators.
      return nullptr;
  }
#undef KEEL_CASE
}

}  // namespace

DispatchKey dispatch_key_of(DeviceType device) {
  TORCH_CHECK(device == kCPU || device == kCUDA || device == kMeta, "a port has no kernels for ",
              device);
  return device == kCPU    ? DispatchKey::CPU
         : device == kCUDA ? DispatchKey::CUDA
                           : DispatchKey::Meta;
}

void Library::define(const std::string& schema, const std::vector<Tag>& tags, bool may_write) {
  if (tags.empty() && !may_write) {
    TorchLibraryHandle library;
    KEEL_SHIM(aoti_torch_library_init_fragment, space_.c_str(), __FILE__, __LINE__, &library);
    return KEEL_SHIM(aoti_torch_library_def, library, schema.c_str());
  }
  py::list named;
  for (Tag tag : tags) {
    if (name_of(tag)) named.append(py::detail::of_torch("Tag").attr(name_of(tag)));
  }
  // Without CONSERVATIVE, TorchScript would drop a call for the sake of a write that it can't see.
  python_library("FRAGMENT", space_, "")
      .attr("define")(schema, may_write ? "CONSERVATIVE" : "", named);
}

Library& Library::def(const std::string& schema, const std::vector<Tag>& tags) {
  define(schema, tags, false);
  return *this;
}

Library& Library::def_with(const std::string& schema, CppFunction kernel,
                           const std::vector<Tag>& tags, bool may_write) {
  const size_t bracket = schema.find('(');
  const bool inferred = bracket == std::string::npos;
  define(inferred ? schema + kernel.signature() : schema, tags, may_write || inferred);
  std::string name;
  std::istringstream(schema.substr(0, bracket)) >> name;
  return impl(name, std::move(kernel));
}

Library& Library::impl(const std::string& name, CppFunction kernel) {
  const char* key = toString(kernel.key.value_or(key_));
  if (kernel.boxed) {
    static constexpr auto kPool = make_pool(std::make_index_sequence<kMostKernels>());
    TORCH_CHECK(kernels().size() < kMostKernels, "a library may have ", kMostKernels, " kernels");
    kernels().push_back(std::move(kernel));
    TorchLibraryHandle library;
    KEEL_SHIM(aoti_torch_library_init_impl, space_.c_str(), key, __FILE__, __LINE__, &library);
    KEEL_SHIM(torch_library_impl, library, name.c_str(), kPool[kernels().size() - 1],
              TORCH_TARGET_VERSION);
  } else {
    const std::string qualified =
        name.find("::") == std::string::npos ? space_ + "::" + name : name;
    python_library("IMPL", space_, "")
        .attr("impl")(qualified, key, with_every_argument(kernel.in_python(), qualified), false);
  }
  return *this;
}

}  // namespace torch

const char* c10::toString(DispatchKey key) {
#define KEEL_QUOTED(name) #name,
  return std::array{KEEL_COMPAT_DISPATCH_KEYS(KEEL_QUOTED)}.at(size_t(key));
#undef KEEL_QUOTED
}

c10::impl::ExcludeDispatchKeyGuard::ExcludeDispatchKeyGuard(DispatchKey key)
    : Within(py::detail::of_torch("_C._ExcludeDispatchKeyGuard")(py::detail::of_torch(
          "_C.DispatchKeySet")(py::detail::of_torch("_C.DispatchKey").attr(toString(key))))) {}
