// scaled_linear, and the two ops that it consists of on a GPU with 8-bit matrix units.

#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>

#include "checks.h"
#include "layout.h"
#include "matmul.h"

namespace tunedops {
namespace {

constexpr auto kE4m3 = at::kFloat8_e4m3fn;
// A row of zeros gets it, and so stays zeros.
constexpr double kSmallestScale = 0x1p-120;

bool has_16_bits_or_more(const Tensor& x) { return x.is_floating_point() && x.element_size() > 1; }

void check_scaled_weight(const Tensor& input, const Tensor& weight, const Tensor& scale) {
  TORCH_CHECK(weight.scalar_type() == kE4m3 || weight.scalar_type() == at::kChar,
              "weight must be float8_e4m3fn or int8, but is ", weight.scalar_type());
  TORCH_CHECK(weight.dim() == 2, "weight must have 2 dims, but has shape ", weight.sizes());
  TORCH_CHECK(has_16_bits_or_more(scale), "weight_scale must have a floating-point dtype of 16 bits or more, but is ",
              scale.scalar_type());
  check_devices({{"input", input}, {"weight", weight}, {"weight_scale", scale}});
  const int64_t n = weight.size(0);
  TORCH_CHECK(scale.numel() == 1 || scale.sizes().equals({n}) || scale.sizes().equals({n, 1}),
              "weight_scale must be a scalar or have shape [", n, "] or [", n, ", 1], but has shape ", scale.sizes());
}

std::optional<at::ScalarType> result_dtype(std::string_view name) {
  if (name == "float16") return at::kHalf;
  if (name == "bfloat16") return at::kBFloat16;
  if (name == "float32") return at::kFloat;
  if (name == "float8_e4m3fn") return kE4m3;
  return std::nullopt;
}

// Round each row of `x`, which is float32. Return the rows, and the scales that restore them.
std::tuple<Tensor, Tensor> quantized(const Tensor& x, at::ScalarType dtype) {
  if (!x.numel()) return {laid_out(x.to(dtype)), laid_out(x.new_zeros(followed_by(leading(x.sizes(), 1), {1})))};
  const double largest = dtype == kE4m3 ? 448 : 127;
  const Tensor scales = x.abs().amax(-1, true).div(largest).clamp_min(kSmallestScale);
  const Tensor rows = x.div(scales).clamp(-largest, largest);  // PyTorch would turn 470 into NaN.
  return {laid_out((dtype == kE4m3 ? rows : rows.round()).to(dtype)), laid_out(scales)};
}

}  // namespace

// The input is not rounded, as on any device without 8-bit matrix units.
Tensor scaled_linear(const Tensor& input, const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
                     OptionalName activation, const OptionalTensor& gate, const OptionalTensor& residual) {
  TORCH_CHECK(has_16_bits_or_more(input), "input must be float16, bfloat16, float32 or float64, but is ",
              input.scalar_type());
  check_scaled_weight(input, weight, weight_scale);
  const Tensor scale = weight_scale.to(weight.device()).reshape({weight_scale.numel(), 1});
  return linear(input, weight.to(input.scalar_type()).mul_(scale), bias, activation, gate, residual);
}

std::tuple<Tensor, Tensor> quantize(const Tensor& input, std::string_view precision, OptionalName norm,
                                    const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                    const OptionalTensor& scale, const OptionalTensor& shift) {
  TORCH_CHECK((precision == "fp8" || precision == "int8") && (!norm || norm == "layer_norm" || norm == "rms_norm"),
              "there is no precision '", precision, "' with a norm '", norm.value_or("None"), "'");
  check_norm(input, weight, bias, or_undefined(scale), or_undefined(shift));
  Tensor x = input.to(at::kFloat);
  if (norm) {
    x = norm == "rms_norm" ? rms_norm(x, {}, eps) : layer_norm(x, {}, {}, eps, {}, {});
    if (const Tensor y = or_undefined(weight); y.defined()) x = x.mul(y.to(at::kFloat));
    if (const Tensor y = or_undefined(bias); y.defined()) x = x.add(y.to(at::kFloat));
    if (const Tensor y = or_undefined(scale); y.defined()) x = x.mul(y.to(at::kFloat).add(1));
    if (const Tensor y = or_undefined(shift); y.defined()) x = x.add(y.to(at::kFloat));
  }
  return quantized(x, precision == "fp8" ? kE4m3 : at::kChar);
}

std::vector<Tensor> scaled_product(const Tensor& input, const Tensor& input_scale, const Tensor& weight,
                                   const Tensor& weight_scale, const OptionalTensor& given_bias,
                                   OptionalName activation, const OptionalTensor& given_gate,
                                   const OptionalTensor& given_residual, std::string_view dtype, bool /*fast_accum*/) {
  const Tensor bias = or_undefined(given_bias), gate = or_undefined(given_gate);
  const Tensor residual = or_undefined(given_residual);
  check_scaled_weight(input, weight, weight_scale);
  check_affine(input, weight, bias, activation, gate, residual);
  const auto result = result_dtype(dtype);
  TORCH_CHECK(input.scalar_type() == weight.scalar_type() && result, "there is no product of ", input.scalar_type(),
              " and ", weight.scalar_type(), " in ", dtype);
  const auto rows = leading(input.sizes(), 1);
  TORCH_CHECK(input_scale.numel() == 1 || input_scale.numel() == c10::multiply_integers(rows),
              "input_scale must be a scalar or have ", c10::multiply_integers(rows), " entries, but has ",
              input_scale.numel());
  TORCH_CHECK(result != kE4m3 || !(is_gated(activation) || gate.defined() || residual.defined()),
              "an 8-bit result can have no gate and no residual");

  const auto of_rows = input_scale.numel() == 1 ? at::DimVector() : followed_by(rows, {1});
  Tensor x = at::linear(input.to(at::kFloat), weight.to(at::kFloat));
  x.mul_(weight_scale.to(x.device()).flatten()).mul_(input_scale.reshape(of_rows));
  if (bias.defined()) x.add_(bias);
  x = epilogue(x, activation, gate, residual);
  if (result != kE4m3) return {laid_out(residual.defined() ? x : x.to(*result))};
  const auto [entries, scales] = quantized(x, kE4m3);
  return {entries, scales};
}

}  // namespace tunedops
