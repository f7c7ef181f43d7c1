// What linear shares with its 8-bit forms.
#pragma once

#include "ops.h"

namespace tunedops {

// The checks of linear that hold for factors of any dtypes.
void check_affine(const Tensor& input, const Tensor& weight, const Tensor& bias, OptionalName activation,
                  const Tensor& gate, const Tensor& residual);

inline bool is_gated(OptionalName activation) { return activation == "geglu" || activation == "swiglu"; }

// All that follows the bias. The result has the dtype of `residual`, or else that of `x`.
Tensor epilogue(Tensor x, OptionalName activation, Tensor gate, const Tensor& residual);

}  // namespace tunedops
