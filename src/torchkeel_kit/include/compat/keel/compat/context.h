// torch's state: threads, modes, the current device and global settings.
#pragma once

#include <keel/compat/aten.h>

namespace keel::compat {

// One of torch's context managers in Python, for a scope.
class Within {
 public:
  explicit Within(py::object manager) : manager_(std::move(manager)) {
    manager_.attr("__enter__")();
  }
  Within(const Within&) = delete;
  ~Within() { manager_.attr("__exit__")(nullptr, nullptr, nullptr); }

 private:
  py::object manager_;
};

template <class R, class... A>
R ask_torch(std::string_view path, const A&... arguments) {
  return py::detail::of_torch(path)(arguments...).template cast<R>();
}

// The first exception of any thread is thrown again in the caller's.
void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  void (*work)(const void*, int64_t, int64_t), const void* function);

}  // namespace keel::compat

namespace at {

namespace internal {
constexpr int64_t GRAIN_SIZE = 32768;
}

int get_num_threads();
int get_thread_num();
bool in_parallel_region();
inline void set_num_threads(int count) { keel::compat::ask_torch<void>("set_num_threads", count); }
inline void init_num_threads() { get_num_threads(); }
inline int64_t divup(int64_t a, int64_t b) { return ceil_div(a, b); }

template <class F>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const F& function) {
  auto work = [](const void* f, int64_t from, int64_t to) {
    (*static_cast<const F*>(f))(from, to);
  };
  keel::compat::parallel_for(begin, end, grain, work, &function);
}

template <class T, class F, class Combine>
T parallel_reduce(int64_t begin, int64_t end, int64_t grain, const T identity, const F& function,
                  const Combine& combine) {
  std::vector<optional<T>> parts(get_num_threads());
  parallel_for(begin, end, grain, [&](int64_t from, int64_t to) {
    parts[get_thread_num()] = function(from, to, identity);
  });
  if (std::count(parts.begin(), parts.end(), nullopt) + 1 == int64_t(parts.size()) && parts[0]) {
    return *parts[0];
  }
  T total = identity;
  for (const auto& part : parts) total = combine(total, part.value_or(identity));
  return total;
}

struct Context {
  static bool deterministicAlgorithms() { return ask("are_deterministic_algorithms_enabled"); }
  static bool deterministicAlgorithmsWarnOnly() {
    return ask("is_deterministic_algorithms_warn_only_enabled");
  }
  static void alertNotDeterministic(std::string_view caller);
  static bool allowTF32CuBLAS() { return setting("backends.cuda.matmul.allow_tf32"); }
  static bool allowTF32CuDNN() { return setting("backends.cudnn.allow_tf32"); }
  static bool benchmarkCuDNN() { return setting("backends.cudnn.benchmark"); }
  static bool deterministicCuDNN() { return setting("backends.cudnn.deterministic"); }
  static bool hasCUDA() { return ask("cuda.is_available"); }
  static void lazyInitCUDA() { keel::compat::ask_torch<void>("cuda.init"); }

 private:
  static bool ask(const char* path) { return keel::compat::ask_torch<bool>(path); }
  static bool setting(const char* path) { return pybind11::detail::of_torch(path).cast<bool>(); }
};

inline Context& globalContext() {
  static Context context;
  return context;
}
inline bool hasCUDA() { return Context::hasCUDA(); }
inline void manual_seed(uint64_t seed) { keel::compat::ask_torch<void>("manual_seed", seed); }

// So that a kernel for autograd can call its own operator. Both leave autograd's keys out.
struct AutoDispatchBelowAutograd : keel::compat::Within {
  AutoDispatchBelowAutograd()
      : Within(pybind11::detail::of_torch("_C._AutoDispatchBelowAutograd")()) {}
};
struct AutoDispatchBelowADInplaceOrView : keel::compat::Within {
  explicit AutoDispatchBelowADInplaceOrView(bool = true)
      : Within(pybind11::detail::of_torch("_C._AutoDispatchBelowADInplaceOrView")()) {}
};
using AutoNonVariableTypeMode = AutoDispatchBelowADInplaceOrView;

}  // namespace at

namespace c10 {

struct GradMode {
  static bool is_enabled() { return aoti_torch_grad_mode_is_enabled(); }
  static void set_enabled(bool on) { aoti_torch_grad_mode_set_enabled(on); }
};

class AutoGradMode {
 public:
  AutoGradMode(bool on) : before_(GradMode::is_enabled()) { GradMode::set_enabled(on); }
  AutoGradMode(const AutoGradMode&) = delete;
  ~AutoGradMode() { GradMode::set_enabled(before_); }

 private:
  bool before_;
};

struct NoGradGuard : AutoGradMode {
  NoGradGuard() : AutoGradMode(false) {}
};

struct InferenceMode : keel::compat::Within {
  InferenceMode(bool on = true) : Within(pybind11::detail::of_torch("inference_mode")(on)) {}
  static bool is_enabled() { return keel::compat::ask_torch<bool>("is_inference_mode_enabled"); }
};

class OptionalDeviceGuard {
 public:
  explicit OptionalDeviceGuard(optional<Device> device = {}) {
    if (device) reset_device(*device);
  }
  OptionalDeviceGuard(const OptionalDeviceGuard&) = delete;
  ~OptionalDeviceGuard() { reset(); }

  void reset_device(Device device) {
    if (device.is_cpu() || device.is_meta() || !device.has_index()) return;
    if (guard_) {
      KEEL_SHIM(aoti_torch_device_guard_set_index, guard_, device.index());
    } else {
      KEEL_SHIM(aoti_torch_create_device_guard, device.index(), &guard_);
    }
  }
  void reset() {
    if (guard_) aoti_torch_delete_device_guard(std::exchange(guard_, nullptr));
  }

 private:
  DeviceGuardHandle guard_ = nullptr;
};

struct DeviceGuard : OptionalDeviceGuard {
  explicit DeviceGuard(Device device) : OptionalDeviceGuard(device) {}
};

}  // namespace c10

// Ranges in a profile are left out.
#define RECORD_FUNCTION(...) static_cast<void>(0)
#define RECORD_USER_SCOPE(...) static_cast<void>(0)
#define C10_LOG_API_USAGE_ONCE(...)
