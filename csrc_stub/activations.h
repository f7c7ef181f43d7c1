// The activations that ops fuse.
#pragma once

#include "ops.h"

namespace tunedops {

// `others` lists the further values that the calling op takes, for the message.
void check_activation(OptionalName name, const char* others = "");
Tensor activate(const Tensor& x, OptionalName name);

// The steps of an expression have float32's range, which of our dtypes only float16 lacks.
inline Tensor widened(const Tensor& x) { return x.scalar_type() == at::kHalf ? x.to(at::kFloat) : x; }

// Whether an op on `x` would first round `other` to float16, as it does to a tensor without dims.
inline bool narrows(const Tensor& x, const Tensor& other) {
  return x.scalar_type() == at::kHalf && other.defined() && !other.dim() && other.scalar_type() != at::kHalf;
}

}  // namespace tunedops
