// The Philox state of torch's CUDA generators. It is read through Python, which refuses while a
// CUDA graph is being captured.
#pragma once

#include <keel/compat/cuda.h>

namespace at {

struct PhiloxCudaState {
  PhiloxCudaState() = default;
  PhiloxCudaState(uint64_t seed, uint64_t offset) : seed_{seed}, offset_{offset} {}
  union Payload {
    uint64_t val;
    int64_t* ptr;
  };
  Payload seed_{}, offset_{};
  uint64_t offset_intragraph_ = 0;
  bool captured_ = false;
};

class CUDAGeneratorImpl {
 public:
  explicit CUDAGeneratorImpl(Generator generator) : generator_(std::move(generator)) {}
  // Reserves `increment` numbers for each thread of a kernel.
  std::pair<uint64_t, uint64_t> philox_engine_inputs(uint64_t increment);
  PhiloxCudaState philox_cuda_state(uint64_t increment) {
    const auto [seed, offset] = philox_engine_inputs(increment);
    return {seed, offset};
  }
  uint64_t current_seed() const { return generator_.current_seed(); }

  std::mutex& mutex_ = Generator::mutex();

 private:
  Generator generator_;
};

// It serves until this thread asks for another.
template <class T>
T* check_generator(const optional<Generator>& generator) {
  TORCH_CHECK(generator && generator->defined() && generator->device().is_cuda(),
              "Expected a 'cuda' device type for generator");
  thread_local optional<T> latest;
  return &latest.emplace(*generator);
}

template <class T>
T* get_generator_or_default(const optional<Generator>& given, const Generator& fallback) {
  return check_generator<T>(given && given->defined() ? *given : fallback);
}

namespace cuda::detail {
Generator getDefaultCUDAGenerator(DeviceIndex device = -1);
}

namespace cuda::philox {
C10_HOST_DEVICE inline std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState state) {
  return {state.seed_.val, state.offset_.val};
}
}  // namespace cuda::philox

}  // namespace at
