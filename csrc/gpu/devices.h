// Makes a backend's context, from what it found out about the GPU at first use.
#pragma once

#include <map>
#include <mutex>

#include "common/math.h"
#include "gpu/runtime.h"

namespace torchkeel::gpu {

template <class Path>
struct Device {
  int multiprocessors, shared_bytes;
  Path best;
  bool launches_early, flushes_fp16 = false;
};

// `inspect(index)` is called for each GPU until it has returned once.
template <class BackendContext, class Path, class Inspect>
BackendContext make_context(int index, void* stream, Allocator allocator, Path cap,
                            Inspect&& inspect) {
  static std::mutex mutex;
  static std::map<int, Device<Path>> known;
  select_device(index);
  const std::lock_guard lock(mutex);
  auto found = known.find(index);
  if (found == known.end()) found = known.emplace(index, inspect(index)).first;
  const Device<Path>& device = found->second;
  return {{static_cast<Stream>(stream), allocator, index, device.multiprocessors,
           device.shared_bytes, device.launches_early, device.flushes_fp16},
          lesser(device.best, cap)};
}

}  // namespace torchkeel::gpu
