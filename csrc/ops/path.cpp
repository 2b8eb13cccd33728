// Tells `doctor` and the tests which path a backend takes on a tensor's device.
#include "ops/backend.h"

namespace torchkeel {
namespace {

std::string path(const keel::Tensor& like) {
  const keel::Call call("_path", "like", like);
  return backend::kPathNames[static_cast<int>(Launch(call).context().path)];
}

}  // namespace

#if defined(KEEL_BACKEND_CPU)
STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, m) { m.def("_path(Tensor like) -> str"); }
#endif

KEEL_LIBRARY_IMPL(torchkeel, m) { m.impl("_path", TORCH_BOX(&path)); }

}  // namespace torchkeel
