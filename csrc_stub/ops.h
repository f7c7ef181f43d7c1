// The ops in ATen's terms. Each has the checks, dtype and strides of its namesake in torch_tunedops/ops.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace tunedops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalName = std::optional<std::string_view>;

Tensor flash_attn(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& attn_mask,
                  double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa);
Tensor flash_attn_infer(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& attn_mask,
                        bool is_causal, std::optional<double> scale, bool enable_gqa);
// Also returns each row's log-sum-exp. It refuses dropout.
std::tuple<Tensor, Tensor> flash_attn_with_lse(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const OptionalTensor& attn_mask, const OptionalTensor& slopes,
                                               const OptionalTensor& sink, const OptionalTensor& seed,
                                               const OptionalTensor& query_starts, const OptionalTensor& key_starts,
                                               std::optional<double> scale, bool bottom_right, int64_t left,
                                               int64_t right, double softcap, double dropout_p, int64_t longest_query,
                                               int64_t longest_key, bool deterministic);
Tensor block_sparse_attn(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& block_mask,
                         int64_t block_size, std::optional<double> scale);

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, OptionalName activation,
              const OptionalTensor& gate, const OptionalTensor& residual);
// Also returns the pre-activation.
std::tuple<Tensor, Tensor> linear_train(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                        OptionalName activation, const OptionalTensor& gate,
                                        const OptionalTensor& residual);

Tensor scaled_linear(const Tensor& input, const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
                     OptionalName activation, const OptionalTensor& gate, const OptionalTensor& residual);
// Returns the rows in 8 bits, and their scales.
std::tuple<Tensor, Tensor> quantize(const Tensor& input, std::string_view precision, OptionalName norm,
                                    const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                    const OptionalTensor& scale, const OptionalTensor& shift);
// A result in e4m3 is followed by the scales of its rows.
std::vector<Tensor> scaled_product(const Tensor& input, const Tensor& input_scale, const Tensor& weight,
                                   const Tensor& weight_scale, const OptionalTensor& bias, OptionalName activation,
                                   const OptionalTensor& gate, const OptionalTensor& residual, std::string_view dtype,
                                   bool fast_accum);

Tensor add(const Tensor& input, const Tensor& other, const at::Scalar& alpha);
Tensor gated_residual(const Tensor& residual, const Tensor& input, const Tensor& gate);
Tensor gated_activation(const Tensor& value, const Tensor& gate, std::string_view activation);
Tensor rms_norm(const Tensor& input, const OptionalTensor& weight, double eps);
Tensor layer_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  const OptionalTensor& scale, const OptionalTensor& shift);
Tensor rope(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
            const OptionalTensor& norm_weight, double eps);
Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, OptionalName activation);

// A caller may write "no tensor" as an empty optional or as an undefined tensor. The latter stands for both.
inline Tensor or_undefined(const OptionalTensor& x) { return x.value_or(Tensor()); }

}  // namespace tunedops
