// The GPU raises a flag in the host's memory, which spares the usual call a copy of every `info`.
#include "gpu/linalg/failures.h"

#include <mutex>
#include <vector>

#include "gpu/early_launch.cuh"

namespace torchkeel::gpu {
namespace {

// A word that every GPU can write. Pinning memory is slow, so a used one is kept for the next call.
class HostFlag {
 public:
  HostFlag() {
    const std::lock_guard lock(mutex_);
    if (spare_.empty()) {
      check(pin(reinterpret_cast<void**>(&word_), sizeof(int)), "pinning memory");
    } else {
      word_ = spare_.back();
      spare_.pop_back();
    }
    *word_ = 0;
  }

  HostFlag(const HostFlag&) = delete;

  ~HostFlag() {
    const std::lock_guard lock(mutex_);
    spare_.push_back(word_);
  }

  int* word() const { return word_; }

 private:
  static inline std::mutex mutex_;
  static inline std::vector<int*> spare_;
  int* word_ = nullptr;
};

constexpr int kThreads = 256;

__global__ void raise_if_failed(const int32_t* info, int64_t batch, int* flag) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_predecessor();
  if (item < batch && info[item] != 0) *flag = 1;
}

}  // namespace

void require_waiting(const Context& context) {
  TK_RUNTIME(StreamCaptureStatus) capture{};
  check(TK_RUNTIME(StreamIsCapturing)(context.stream, &capture), "reading the stream's state");
  KEEL_CHECK(capture == TK_RUNTIME(StreamCaptureStatusNone),
             "linalg: checking for errors waits for the GPU, which a CUDA graph can't capture. "
             "cholesky_ex and solve_ex don't wait; keep the other ops outside the graph.");
}

void any_failed(const linalg::Problem& p, const Context& context, bool* failed) {
  const HostFlag flag;
  launch_early(TK_KERNEL(raise_if_failed), checked_blocks(ceil_div(p.batch, kThreads), kThreads),
               kThreads, 0, context, p.info, p.batch, flag.word());
  check(TK_RUNTIME(StreamSynchronize)(context.stream), "waiting for a result");
  *failed = *flag.word() != 0;
}

}  // namespace torchkeel::gpu
