// All that <torch/extension.h> stands for.
#pragma once

#include <keel/compat/module.h>
#include <keel/compat/torch.h>
