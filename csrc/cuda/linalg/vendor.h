// cuSOLVER and cuBLAS, as the running torch brings them. Linking either would tie this library to
// one CUDA major, so the few functions that it needs are looked up by name. Their arguments are the
// same in cuSOLVER 11 and 12, and in cuBLAS 12 and 13.
#pragma once

#include <mutex>

#include "gpu/runtime.h"

namespace torchkeel::cuda {

using VendorHandle = void*;

// The values of the vendor's enumerations.
inline constexpr int kLowerTriangle = 0, kNotTransposed = 0, kTransposed = 1;
inline constexpr int kInvalidValue = 3;  // a status of cuSOLVER

// Finds a function by its name, and loads its library if torch has not.
void* find_vendor_function(const char* name);

void check_vendor_status(int status, const char* name);

// The function `name`, with these parameters. Calling it raises unless it returns success.
template <class... Parameters>
struct Vendor {
  const char* name;

  int status(Parameters... arguments) const {
    return reinterpret_cast<int (*)(Parameters...)>(find_vendor_function(name))(arguments...);
  }

  void operator()(Parameters... arguments) const {
    check_vendor_status(status(arguments...), name);
  }
};

// The CUDA context's one handle of a library, set to the context's stream. No other thread can move
// it to another stream while this lasts.
class HandleLease {
 public:
  enum Library { kSolver, kBlas };

  HandleLease(Library library, const gpu::Context& context);

  VendorHandle handle() const { return handle_; }
  // cuSOLVER's default options, which its 64-bit functions take.
  VendorHandle options() const { return options_; }

 private:
  std::unique_lock<std::mutex> lock_;
  VendorHandle handle_, options_;
};

}  // namespace torchkeel::cuda
