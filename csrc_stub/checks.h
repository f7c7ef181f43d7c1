// Check arguments, and name the one at fault. An undefined tensor passes every check.
#pragma once

#include <initializer_list>

#include "ops.h"

namespace tunedops {

struct Named {
  Named(const char* name, const Tensor& tensor) : name(name), tensor(tensor) {}
  Named(const char* name, const OptionalTensor& tensor) : name(name), tensor(or_undefined(tensor)) {}

  const char* name;
  Tensor tensor;
};
using Arguments = std::initializer_list<Named>;

// As in PyTorch, a scalar on the CPU may join tensors from elsewhere.
void check_devices(Arguments arguments);
void check_floating(Arguments arguments);
void check_rank(const Tensor& input, int64_t least);
void check_vectors(int64_t length, Arguments arguments);
void check_expands(at::IntArrayRef shape, Arguments arguments);
void check_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& scale,
                const Tensor& shift);

// The shape that both broadcast to, if there is one.
std::optional<at::DimVector> broadcast(at::IntArrayRef a, at::IntArrayRef b);

// `shape` without its last `count` dims, or with none if it has fewer.
at::IntArrayRef leading(at::IntArrayRef shape, size_t count);
at::DimVector followed_by(at::IntArrayRef shape, at::IntArrayRef more);

}  // namespace tunedops
