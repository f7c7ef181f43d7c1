// matmul and linear.

#include "matmul.h"

#include <ATen/ops/linear.h>

#include "activations.h"
#include "checks.h"
#include "layout.h"

namespace tunedops {
namespace {

void check_factors(const Named& a, const Named& b) {
  for (const auto& [name, x] : {a, b}) TORCH_CHECK(x.dim() > 0, name, " must have 1 or more dims, but is a scalar");
  check_devices({a, b});
  TORCH_CHECK(a.tensor.scalar_type() == b.tensor.scalar_type(), b.name, " must have the dtype of ", a.name, ", ",
              a.tensor.scalar_type(), ", but is ", b.tensor.scalar_type());
}

void check_linear(const Tensor& input, const Tensor& weight, const Tensor& bias, OptionalName activation,
                  const Tensor& gate, const Tensor& residual) {
  check_factors({"input", input}, {"weight", weight});
  TORCH_CHECK(!bias.defined() || bias.scalar_type() == input.scalar_type(), "bias must have the dtype of input, ",
              input.scalar_type(), ", but is ", bias.scalar_type());
  if (activation || gate.defined() || residual.defined()) check_floating({{"input", input}});
  check_affine(input, weight, bias, activation, gate, residual);
}

// Return the result and the pre-activation, in any layout. They may be one tensor.
std::tuple<Tensor, Tensor> linear_parts(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                        OptionalName activation, const Tensor& gate, const Tensor& residual) {
  check_linear(input, weight, or_undefined(bias), activation, gate, residual);
  const Tensor product = at::linear(input, weight, bias);
  return {epilogue(product, activation, gate, residual), product};
}

}  // namespace

void check_affine(const Tensor& input, const Tensor& weight, const Tensor& bias, OptionalName activation,
                  const Tensor& gate, const Tensor& residual) {
  if (!is_gated(activation)) check_activation(activation, "None, 'geglu', 'swiglu', ");
  check_rank(input, 1);
  check_devices({{"input", input}, {"bias", bias}, {"gate", gate}, {"residual", residual}});
  TORCH_CHECK(weight.dim() <= 2, "weight must have 1 or 2 dims, but has shape ", weight.sizes());
  TORCH_CHECK(input.size(-1) == weight.size(-1), "input of shape ", input.sizes(), " and weight of shape ",
              weight.sizes(), " must agree in their last dim");
  auto shape = followed_by(leading(input.sizes(), 1), leading(weight.sizes(), 1));
  check_expands(shape, {{"bias", bias}});
  if (is_gated(activation)) {
    TORCH_CHECK(weight.dim() == 2 && shape.back() % 2 == 0, *activation,
                " needs a weight with an even number of rows, not ", weight.sizes());
    shape.back() /= 2;
  }
  check_floating({{"gate", gate}, {"residual", residual}});
  check_expands(shape, {{"gate", gate}, {"residual", residual}});
}

Tensor epilogue(Tensor x, OptionalName activation, Tensor gate, const Tensor& residual) {
  const auto dtype = x.scalar_type();
  if (is_gated(activation) || (activation && gate.defined()) || narrows(x, gate) || narrows(x, residual)) {
    x = widened(x);
  }
  if (is_gated(activation)) {
    const int64_t half = x.size(-1) / 2;
    const Tensor value = x.slice(-1, 0, half);
    x = activate(x.slice(-1, half), activation == "geglu" ? "gelu" : "silu");
    if (gate.defined()) {
      x = x.mul(value);
    } else {
      gate = value;
    }
  } else {
    x = activate(x, activation);
  }
  if (!residual.defined()) return (gate.defined() ? x.mul(gate) : x).to(dtype);
  // A residual stream keeps its precision.
  const Tensor stream = residual.to(x.device());
  return (gate.defined() ? stream.addcmul(x, gate.to(x.device())) : stream.add(x)).to(residual.scalar_type());
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  check_factors({"a", a}, {"b", b});
  TORCH_CHECK(a.size(-1) == b.size(b.dim() > 1 ? -2 : 0), "a of shape ", a.sizes(), " and b of shape ", b.sizes(),
              " cannot be multiplied");
  const auto a_batch = leading(a.sizes(), 2), b_batch = leading(b.sizes(), 2);
  TORCH_CHECK(broadcast(a_batch, b_batch), "the batch dims of a, ", a_batch, ", and b, ", b_batch,
              ", do not broadcast");
  return laid_out(a.matmul(b));
}

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, OptionalName activation,
              const OptionalTensor& gate, const OptionalTensor& residual) {
  const auto parts = linear_parts(input, weight, bias, activation, or_undefined(gate), or_undefined(residual));
  return laid_out(std::get<0>(parts));
}

std::tuple<Tensor, Tensor> linear_train(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                        OptionalName activation, const OptionalTensor& gate,
                                        const OptionalTensor& residual) {
  const auto [out, product] = linear_parts(input, weight, bias, activation, or_undefined(gate), or_undefined(residual));
  return {laid_out(out), laid_out(out.is_same(product) ? product.clone() : product)};
}

}  // namespace tunedops
