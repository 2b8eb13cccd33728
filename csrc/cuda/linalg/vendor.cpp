#include "cuda/linalg/vendor.h"

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <string>

namespace torchkeel::cuda {
namespace {

struct Blas {
  void* library;
  std::string folder;
  int major;
};

// The cuBLAS that torch's CUDA library links. A process may hold another, of another major.
const Blas& blas() {
  static const Blas found = [] {
    void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* get_property = torch ? dlsym(torch, "cublasGetProperty") : nullptr;
    Dl_info place{};
    KEEL_CHECK(get_property != nullptr && dladdr(get_property, &place) != 0, keel::kUnsupported,
               "large matrices on cuda need the cuBLAS and cuSOLVER that torch brings, and this "
               "torch links no shared cuBLAS. Use torch.linalg for them.");
    constexpr int kMajorVersion = 0;
    int major = 0;
    check_vendor_status(reinterpret_cast<int (*)(int, int*)>(get_property)(kMajorVersion, &major),
                        "cublasGetProperty");
    const std::string path = place.dli_fname;
    return Blas{torch, path.substr(0, path.rfind('/') + 1), major};
  }();
  return found;
}

// The cuSOLVER that goes with that cuBLAS, whose major is one higher.
void* solver() {
  static void* const found = [] {
    const std::string name = keel::concat("libcusolver.so.", blas().major - 1);
    if (void* loaded = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return loaded;
    // CUDA 12's wheels keep each library in a folder of its own. Last comes the system's search.
    const std::string& beside = blas().folder;
    for (const std::string& folder : {beside, beside + "../../cusolver/lib/", std::string()}) {
      if (void* loaded = dlopen((folder + name).c_str(), RTLD_LAZY | RTLD_LOCAL)) return loaded;
    }
    keel::fail(keel::kUnsupported, "large matrices on cuda need ", name, ", which is not beside ",
               "torch's cuBLAS in ", beside, " (", dlerror(), "). Reinstall torch.");
  }();
  return found;
}

// Never destroyed: at exit the driver may be gone already.
struct Slot {
  std::mutex in_use;
  VendorHandle handle = nullptr, options = nullptr;
};

// A handle belongs to the CUDA context that it was made in.
Slot& slot_of(HandleLease::Library library) {
  static std::mutex mutex;
  static auto& slots = *new std::map<std::pair<int, std::optional<uint64_t>>, Slot>;
  const std::lock_guard lock(mutex);
  return slots[{library, gpu::current_context()}];
}

}  // namespace

void* find_vendor_function(const char* name) {
  void* function = dlsym(std::strncmp(name, "cublas", 6) == 0 ? blas().library : solver(), name);
  KEEL_CHECK(function != nullptr, keel::kUnsupported, "the CUDA libraries of this torch lack ",
             name, ". Install a torch built for CUDA 12.6 or later.");
  return function;
}

void check_vendor_status(int status, const char* name) {
  const int allocation_failed = std::strncmp(name, "cublas", 6) == 0 ? 3 : 2;
  KEEL_CHECK(status != allocation_failed, keel::kOutOfMemory, name,
             " could not allocate on the GPU. Call torch.cuda.empty_cache(), or split the call.");
  KEEL_CHECK(status == 0, "torchkeel: ", name, " failed with status ", status,
             ". If a CUDA graph is being captured, make the same call once before the capture.");
}

HandleLease::HandleLease(Library library, const gpu::Context& context) {
  Slot& slot = slot_of(library);
  lock_ = std::unique_lock(slot.in_use);
  const bool solves = library == kSolver;
  auto create = [](const char* name, VendorHandle& kept) {
    if (kept != nullptr) return;
    VendorHandle made = nullptr;
    Vendor<VendorHandle*>{name}(&made);
    kept = made;
  };
  create(solves ? "cusolverDnCreate" : "cublasCreate_v2", slot.handle);
  if (solves) create("cusolverDnCreateParams", slot.options);
  handle_ = slot.handle, options_ = slot.options;
  Vendor<VendorHandle, gpu::Stream>{solves ? "cusolverDnSetStream" : "cublasSetStream_v2"}(
      handle_, context.stream);
}

}  // namespace torchkeel::cuda
