// The activations that ops fuse.
#pragma once

#include "ops.h"

namespace tunedops {

// `others` lists the further values that the calling op takes, for the message.
void check_activation(OptionalName name, const char* others = "");
Tensor activate(const Tensor& x, OptionalName name);

}  // namespace tunedops
