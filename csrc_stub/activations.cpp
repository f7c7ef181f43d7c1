#include "activations.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

namespace tunedops {

void check_activation(OptionalName name, const char* others) {
  TORCH_CHECK(!name || name == "relu" || name == "gelu" || name == "gelu_tanh" || name == "silu",
              "activation must be one of ", others, "'relu', 'gelu', 'gelu_tanh', 'silu', but is '", *name, "'");
}

Tensor activate(const Tensor& x, OptionalName name) {
  if (!name) return x;
  if (name == "relu") return x.relu();
  if (name == "silu") return at::silu(x);
  return at::gelu(x, name == "gelu_tanh" ? "tanh" : "none");
}

}  // namespace tunedops
