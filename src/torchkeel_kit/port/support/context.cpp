// Names, threads and global state.
#include "support.h"

namespace keel::compat {
namespace {
thread_local bool is_parallel = false;
}

void shim_failed(const char* shim) {
  static auto* text = find_shim<const char*()>("torch_exception_get_what_without_backtrace");
  throw Error(text ? text() : str(shim, " failed. torch has written the reason to stderr."));
}

void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  void (*work)(const void*, int64_t, int64_t), const void* function) {
  std::exception_ptr thrown;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  auto guarded = [&](int64_t from, int64_t to) {
    const bool before = std::exchange(is_parallel, is_parallel || to - from < end - begin);
    try {
      work(function, from, to);
    } catch (...) {
      if (!failed.test_and_set()) thrown = std::current_exception();
    }
    is_parallel = before;
  };
  auto part = [](int64_t from, int64_t to, void* f) {
    (*static_cast<decltype(guarded)*>(f))(from, to);
  };
#ifdef KEEL_COMPAT_KEEPS_GIL
  WithoutGil for_the_workers;
#endif
  KEEL_SHIM(torch_parallel_for, begin, end, grain, part, &guarded);
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace keel::compat

namespace at {

int get_num_threads() {
  uint32_t count;
  KEEL_SHIM(torch_get_num_threads, &count);
  return count;
}

int get_thread_num() {
  uint32_t place;
  KEEL_SHIM(torch_get_thread_idx, &place);
  return place;
}

bool in_parallel_region() { return keel::compat::is_parallel; }

void Context::alertNotDeterministic(std::string_view caller) {
  if (!deterministicAlgorithms()) return;
  const std::string text = str(caller,
                               " does not have a deterministic implementation, but you set "
                               "'torch.use_deterministic_algorithms(True)'.");
  TORCH_CHECK(deterministicAlgorithmsWarnOnly(), text);
  TORCH_WARN(text);
}

Device Generator::device() const { return python_.attr("device").cast<Device>(); }
uint64_t Generator::current_seed() const { return python_.attr("initial_seed")().cast<uint64_t>(); }
void Generator::set_current_seed(uint64_t seed) { python_.attr("manual_seed")(seed); }

std::mutex& Generator::mutex() {
  static std::mutex shared;
  return shared;
}

}  // namespace at

namespace c10 {

ScalarType promoteTypes(ScalarType a, ScalarType b) { return at::promote_types(a, b); }

ScalarType get_default_dtype_as_scalartype() {
  return keel::compat::ask_torch<ScalarType>("get_default_dtype");
}

Device::Device(const std::string& name) {
  uint32_t type;
  int32_t index;
  TORCH_CHECK(!torch_parse_device_string(name.c_str(), &type, &index), "Invalid device string: '",
              name, "'");
  *this = Device(DeviceType(type), index);
}

std::string DeviceTypeName(DeviceType type, bool lower_case) {
  static const std::map<DeviceType, std::string> names = {
      {kCPU, "CPU"},   {kCUDA, "CUDA"},
      {kHIP, "HIP"},   {kMeta, "META"},
      {kMPS, "MPS"},   {kXLA, "XLA"},
      {kXPU, "XPU"},   {kHPU, "HPU"},
      {kMTIA, "MTIA"}, {kPrivateUse1, "PRIVATEUSEONE"}};
  std::string name = names.count(type) ? names.at(type) : str("DEVICE", int(type));
  for (char& letter : name) letter = lower_case ? std::tolower(letter) : letter;
  return name;
}

std::ostream& operator<<(std::ostream& out, Layout layout) {
  constexpr std::array kNames{"Strided",   "Sparse",    "SparseCsr", "Mkldnn",
                              "SparseCsc", "SparseBsr", "SparseBsc", "Jagged"};
  return out << kNames.at(size_t(layout));
}

std::ostream& operator<<(std::ostream& out, MemoryFormat format) {
  return out << std::array{"Contiguous", "Preserve", "ChannelsLast", "ChannelsLast3d"}.at(
             size_t(format));
}

}  // namespace c10

// As the compiler spells it, which is how torch gets it too.
template <class T>
static std::string spelling() {
  const std::string whole = __PRETTY_FUNCTION__;
  const size_t start = whole.find("T = ") + 4;
  return whole.substr(start, whole.find_first_of(";]", start) - start);
}

std::string_view caffe2::TypeMeta::name() const {
  static const std::map<ScalarType, std::string> names = {
#define KEEL_ENTRY(Type, name) {ScalarType::name, spelling<Type>()},
      AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KEEL_ENTRY)
#undef KEEL_ENTRY
  };
  return names.count(type_) ? std::string_view(names.at(type_)) : "nullptr (uninitialized)";
}
