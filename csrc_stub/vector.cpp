// The elementwise ops, the norms and rope.

#include <ATen/ops/cat.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <vector>

#include "activations.h"
#include "checks.h"
#include "layout.h"

namespace tunedops {
namespace {

// Check the arguments of an elementwise op, and return its result's order.
Order elementwise_order(Arguments arguments) {
  check_devices(arguments);
  at::DimVector shape;
  std::vector<Tensor> tensors;
  for (const auto& [name, x] : arguments) {
    const auto joint = broadcast(shape, x.sizes());
    TORCH_CHECK(joint, name, " of shape ", x.sizes(), " does not broadcast with ", at::IntArrayRef(shape));
    shape = *joint;
    tensors.push_back(x);
  }
  return memory_order(std::ssize(shape), tensors);
}

// A norm's input and parameters in one dtype, which not all of PyTorch's kernels give them by themselves.
struct Alike {
  Alike(const Tensor& input, const OptionalTensor& given_weight, const OptionalTensor& given_bias) {
    const Tensor w = or_undefined(given_weight), b = or_undefined(given_bias);
    auto dtype = input.scalar_type();
    for (const Tensor& other : {w, b}) {
      if (other.defined() && other.scalar_type() != dtype) {
        dtype = dtype == at::kDouble || other.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
      }
    }
    x = input.to(dtype);
    if (w.defined()) weight = w.to(dtype);
    if (b.defined()) bias = b.to(dtype);
  }

  Tensor x;
  OptionalTensor weight, bias;
};

Tensor rms_normed(const Tensor& input, const OptionalTensor& weight, double eps) {
  const Alike alike(input, weight, std::nullopt);
  return at::rms_norm(alike.x, {input.size(-1)}, alike.weight, eps).to(input.scalar_type());
}

void check_rope(const Tensor& input, const Tensor& cos, const Tensor& sin, const OptionalTensor& norm_weight) {
  const Arguments all = {{"input", input}, {"cos", cos}, {"sin", sin}, {"norm_weight", norm_weight}};
  check_floating(all);
  check_devices(all);
  check_rank(input, 1);
  const int64_t width = input.size(-1);
  TORCH_CHECK(width % 2 == 0, "the last dim of input must be even, but its shape is ", input.sizes());
  check_vectors(width, {{"norm_weight", norm_weight}});
  TORCH_CHECK(cos.dim() > 0 && (cos.size(-1) == width || 2 * cos.size(-1) == width), "the last dim of cos must be ",
              width, " or half that, but its shape is ", cos.sizes());
  TORCH_CHECK(sin.dim() > 0 && sin.size(-1) == cos.size(-1),
              "the last dim of sin must be that of cos, but its shape is ", sin.sizes());
  check_expands(followed_by(leading(input.sizes(), 1), {cos.size(-1)}), {{"cos", cos}, {"sin", sin}});
}

Tensor rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  const int64_t width = x.size(-1);
  const Tensor first = interleaved ? x.slice(-1, 0, width, 2) : x.slice(-1, 0, width / 2);
  const Tensor second = interleaved ? x.slice(-1, 1, width, 2) : x.slice(-1, width / 2, width);
  const auto join = [&](const Tensor& a, const Tensor& b) {
    return interleaved ? at::stack({a, b}, -1).flatten(-2) : at::cat({a, b}, -1);
  };
  if (cos.size(-1) == width) return x.mul(cos).add(join(second.neg(), first).mul(sin));
  return join(first.mul(cos).sub(second.mul(sin)), second.mul(cos).add(first.mul(sin)));
}

Order group_norm_order(const Tensor& x) {
  bool has_pixels = false, channels_last = steps_along(x, 1);
  for (int64_t dim = 2; dim < x.dim(); ++dim) {
    if (x.size(dim) == 1) continue;
    has_pixels = true;
    channels_last &= x.stride(1) < x.stride(dim);
  }
  Order order = row_major(x.dim());
  if (has_pixels && channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

}  // namespace

Tensor add(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
  const auto dtype = at::result_type(input, other);
  TORCH_CHECK(!alpha.isBoolean() || dtype == at::kBool, "alpha may only be a bool if the result is, but that is ",
              dtype);
  const Order order = elementwise_order({{"input", input}, {"other", other}});
  const bool rounds_alpha = !alpha.equal(1) && input.is_cpu();
  if (dtype == at::kHalf && (rounds_alpha || narrows(input, other) || narrows(other, input))) {
    return laid_out(input.to(at::kFloat).add(other.to(at::kFloat), alpha).to(dtype), order);
  }
  return laid_out(input.add(other, alpha), order);
}

Tensor gated_residual(const Tensor& residual, const Tensor& input, const Tensor& gate) {
  const Arguments all = {{"residual", residual}, {"input", input}, {"gate", gate}};
  check_floating(all);
  const Order order = elementwise_order(all);
  const Tensor sum = input.scalar_type() == at::kHalf && residual.dim() && input.dim() && gate.dim()
                         ? residual.addcmul(gate, input)
                         : widened(residual).add(widened(gate).mul(widened(input)));
  return laid_out(sum.to(residual.scalar_type()), order);
}

Tensor gated_activation(const Tensor& value, const Tensor& gate, std::string_view activation) {
  const Arguments all = {{"value", value}, {"gate", gate}};
  check_activation(activation);
  check_floating(all);
  const Order order = elementwise_order(all);
  const Tensor factor = gate.dim() ? value : widened(value);
  return laid_out(factor.mul(activate(widened(gate), activation)).to(value.scalar_type()), order);
}

Tensor rms_norm(const Tensor& input, const OptionalTensor& weight, double eps) {
  check_norm(input, weight, std::nullopt, {}, {});
  return laid_out(input.numel() ? rms_normed(input, weight, eps) : input.clone());
}

Tensor layer_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  const OptionalTensor& given_scale, const OptionalTensor& given_shift) {
  const Tensor scale = or_undefined(given_scale), shift = or_undefined(given_shift);
  check_norm(input, weight, bias, scale, shift);
  if (!input.numel()) return laid_out(input.clone());
  const Alike alike(scale.defined() || shift.defined() ? widened(input) : input, weight, bias);
  Tensor x = at::layer_norm(alike.x, {input.size(-1)}, alike.weight, alike.bias, eps);
  if (scale.defined()) x = x.mul(scale.to(c10::promoteTypes(x.scalar_type(), scale.scalar_type())).add(1));
  if (shift.defined()) x = x.add(shift);
  return laid_out(x.to(input.scalar_type()));
}

Tensor rope(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
            const OptionalTensor& norm_weight, double eps) {
  check_rope(input, cos, sin, norm_weight);
  // The input's order, but with the last dim innermost.
  Order order = memory_order(input.dim(), {input});
  std::stable_partition(order.begin(), order.end(), [&](int64_t dim) { return dim != input.dim() - 1; });
  if (!input.numel()) return laid_out(input.clone(), order);
  const Tensor x = or_undefined(norm_weight).defined() ? rms_normed(widened(input), norm_weight, eps) : widened(input);
  return laid_out(rotated(x, cos, sin, interleaved).to(input.scalar_type()), order);
}

Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, OptionalName activation) {
  const Arguments all = {{"input", input}, {"weight", weight}, {"bias", bias}};
  check_activation(activation, "None, ");
  check_floating(all);
  check_devices(all);
  check_rank(input, 2);
  TORCH_CHECK(num_groups > 0 && input.size(1) % num_groups == 0, "num_groups must be positive and divide the ",
              input.size(1), " channels, but is ", num_groups);
  check_vectors(input.size(1), {{"weight", weight}, {"bias", bias}});
  const Order order = group_norm_order(input);
  if (!input.numel()) return laid_out(input.clone(), order);
  // PyTorch keeps rsqrt(variance + eps) in the input's dtype.
  const Alike alike(activation || eps < 0x1p-30 ? widened(input) : input, weight, bias);
  const Tensor x = at::group_norm(alike.x, num_groups, alike.weight, alike.bias, eps);
  return laid_out(activate(x, activation).to(input.scalar_type()), order);
}

}  // namespace tunedops
