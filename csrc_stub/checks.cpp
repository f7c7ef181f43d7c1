#include "checks.h"

#include <algorithm>

namespace tunedops {

void check_devices(Arguments arguments) {
  const Named* first = nullptr;
  for (const Named& argument : arguments) {
    const Tensor& x = argument.tensor;
    if (!x.defined() || (x.dim() == 0 && x.is_cpu())) continue;
    if (!first) first = &argument;
    TORCH_CHECK(x.device() == first->tensor.device(), argument.name, " must be on the device of ", first->name, ", ",
                first->tensor.device(), ", but is on ", x.device());
  }
}

void check_floating(Arguments arguments) {
  for (const auto& [name, x] : arguments) {
    TORCH_CHECK(!x.defined() || x.is_floating_point(), name, " must have a floating-point dtype, but is ",
                x.scalar_type());
  }
}

void check_rank(const Tensor& input, int64_t least) {
  TORCH_CHECK(input.dim() >= least, "input must have ", least, " or more dims, but has shape ", input.sizes());
}

void check_vectors(int64_t length, Arguments arguments) {
  for (const auto& [name, x] : arguments) {
    TORCH_CHECK(!x.defined() || (x.dim() == 1 && x.size(0) == length), name, " must have shape [", length,
                "], but has shape ", x.sizes());
  }
}

void check_expands(at::IntArrayRef shape, Arguments arguments) {
  for (const auto& [name, x] : arguments) {
    if (!x.defined()) continue;
    const auto joint = broadcast(shape, x.sizes());
    TORCH_CHECK(joint && shape.equals(*joint), name, " of shape ", x.sizes(), " does not broadcast to ", shape);
  }
}

void check_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& scale,
                const Tensor& shift) {
  const Arguments all = {{"input", input}, {"weight", weight}, {"bias", bias}, {"scale", scale}, {"shift", shift}};
  check_floating(all);
  check_devices(all);
  check_rank(input, 1);
  check_vectors(input.size(-1), {{"weight", weight}, {"bias", bias}});
  check_expands(input.sizes(), {{"scale", scale}, {"shift", shift}});
}

std::optional<at::DimVector> broadcast(at::IntArrayRef a, at::IntArrayRef b) {
  if (a.size() < b.size()) std::swap(a, b);
  at::DimVector shape(a);
  for (size_t dim = 0; dim < b.size(); ++dim) {
    int64_t& size = shape[a.size() - b.size() + dim];
    if (size == 1) size = b[dim];
    if (b[dim] != 1 && b[dim] != size) return std::nullopt;
  }
  return shape;
}

at::IntArrayRef leading(at::IntArrayRef shape, size_t count) {
  return shape.slice(0, shape.size() - std::min(count, shape.size()));
}

at::DimVector followed_by(at::IntArrayRef shape, at::IntArrayRef more) {
  at::DimVector joined(shape);
  joined.append(more.begin(), more.end());
  return joined;
}

}  // namespace tunedops
