// Lends a GPU's kernels torch's current stream and torch's allocator.
#pragma once

#include <keel/binding.h>

#include "common/kernels.h"

namespace torchkeel {

class Launch {
 public:
  explicit Launch(const keel::Call& call)
      : call_(call),
        scope_(call.place()),
        context_(backend::make_context(call.place().index, scope_.stream(), {allocate, this})) {}

  const backend::Context& context() const { return context_; }

 private:
  // torch reuses a freed block only for later work on the same stream, so the launch may outlive
  // it.
  static void* allocate(void* owner, int64_t bytes) {
    auto& self = *static_cast<Launch*>(owner);
    self.workspaces_.push_back(self.call_.empty({bytes}, keel::ScalarType::Byte));
    return self.workspaces_.back().data_ptr();
  }

  const keel::Call& call_;
  keel::DeviceScope scope_;
  std::vector<keel::Tensor> workspaces_;
  backend::Context context_;
};

}  // namespace torchkeel
