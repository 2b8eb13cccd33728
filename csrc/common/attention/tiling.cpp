// Apart from its header, so that no unit with an instruction set's flags builds the message.
#include "common/attention/tiling.h"

#include <keel/error.h>

namespace torchkeel {

void Tiling::refuse() {
  keel::fail("attention: too many rows and heads for one call. Split the batch.");
}

}  // namespace torchkeel
