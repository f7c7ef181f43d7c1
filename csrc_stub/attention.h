// What the attention ops share.
#pragma once

#include <limits>

#include "layout.h"

namespace tunedops {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Check a call's tensors by SDPA's rules, and return the shape of its result.
at::DimVector attention_shape(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                              bool enable_gqa);
void check_dropout(double dropout_p);

// As PyTorch does it: in the query's order wherever it has a fused kernel.
Order attention_order(const Tensor& query, int64_t rank);

// Whether autograd is recording any of them. Some may be undefined.
bool needs_gradients(at::TensorList tensors);

}  // namespace tunedops
