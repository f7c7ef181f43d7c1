// flash_attn and block_sparse_attn: PyTorch's attention, with the few faults of its fused kernels steered around.

#include "attention.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>
#include <torch/headeronly/version.h>

#include <algorithm>

#include "checks.h"

namespace tunedops {
namespace {

constexpr int64_t kLowestFusedRank = TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 214 ? 3 : 4;

// Broadcast `shape` with the dims of `x` before its last two. Grouped heads count as the query's.
at::DimVector with_leading(at::IntArrayRef shape, const Named& argument, const Tensor& query, bool enable_gqa) {
  const auto& [name, x] = argument;
  at::DimVector own(leading(x.sizes(), 2));
  if (enable_gqa && x.size(-3) != query.size(-3)) {
    TORCH_CHECK(x.size(-3) != 0 && query.size(-3) % x.size(-3) == 0, "the number of heads in ", name, ", ", x.size(-3),
                ", must divide that in query, ", query.size(-3));
    own.back() = query.size(-3);
  }
  const auto joint = broadcast(shape, own);
  TORCH_CHECK(joint, "the leading dims of ", name, ", ", at::IntArrayRef(own), ", do not broadcast with ", shape);
  return *joint;
}

Tensor with_causality(const Tensor& mask, const Tensor& query, const Tensor& key) {
  const Tensor past = query.new_ones({query.size(-2), key.size(-2)}, at::kBool).tril();
  return mask.scalar_type() == at::kBool ? mask.logical_and(past) : at::where(past, mask, kHidden);
}

// Fused kernels give wrong answers, or fault, on rows that do not start at multiples of 16 bytes.
Tensor aligned(const Tensor& x) {
  if (!x.is_cuda()) return x;
  bool sound = reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
  if (x.dim() > 1 && x.stride(-1) == 1 && x.size(-1) * x.element_size() % 16 == 0) {
    for (int64_t dim = 0; dim < x.dim() - 1; ++dim) {
      sound &= x.size(dim) == 1 || x.stride(dim) * x.element_size() % 16 == 0;
    }
  }
  return sound ? x : x.clone();
}

Tensor attend(Tensor query, const Tensor& key, const Tensor& value, Tensor mask, double dropout_p, bool is_causal,
              std::optional<double> scale, bool enable_gqa) {
  const auto shape = attention_shape(query, key, value, mask, enable_gqa);
  // PyTorch's CPU kernel ends the process if there are no heads.
  if (c10::multiply_integers(shape) == 0 || key.size(-2) == 0) return query.new_zeros(shape);
  // Fused kernels divide by the share that is kept.
  if (dropout_p == 1) return attend(query, key, value, mask, 0, is_causal, scale, enable_gqa).mul(0);

  if (scale && *scale <= 0) {  // Fused kernels scale their -inf too, and cuDNN its maximum.
    query = *scale < 0 ? query.neg() : query.mul(0);
    scale = *scale < 0 ? -*scale : 1.0;
  }
  const auto sdpa = [&](const OptionalTensor& attn_mask, bool causal) {
    return at::scaled_dot_product_attention(aligned(query), aligned(key), aligned(value), attn_mask, dropout_p, causal,
                                            scale, enable_gqa);
  };
  if (!mask.defined()) return sdpa(std::nullopt, is_causal);

  mask = aligned(mask);
  if (mask.dim() < 2) mask = mask.reshape({1, mask.numel()});
  // For cuDNN, PyTorch would turn False into -65504, and a row with no key would not come out as zeros.
  if (mask.scalar_type() == at::kBool && mask.is_cuda()) mask = at::where(mask, query.new_zeros({}), kHidden);
  // The fused forward looks only at the query, key and value to decide whether to keep what backward reads.
  if (mask.requires_grad() && query.is_cuda() && !query.requires_grad()) query = query.add(mask.slice(-1, 0, 0).sum());
  if (!is_causal) return sdpa(mask, false);

  // The fused backward leaves the mask's gradient unwritten above the diagonal.
  if (!mask.requires_grad()) {
    try {
      return sdpa(mask, true);
    } catch (const c10::Error& error) {
      // Some of PyTorch's kernels apply a mask and causality both, and some refuse.
      if (error.msg().find("is_causal") == std::string::npos) throw;
    }
  }
  return sdpa(with_causality(mask, query, key), false);
}

}  // namespace

at::DimVector attention_shape(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                              bool enable_gqa) {
  const auto dtype = query.scalar_type();
  for (const auto& [name, x] : Arguments{{"query", query}, {"key", key}, {"value", value}}) {
    TORCH_CHECK(x.dim() >= 2, name, " must have at least 2 dims, but has shape ", x.sizes());
    TORCH_CHECK_INDEX(!enable_gqa || x.dim() >= 3, "enable_gqa needs a dim for heads, but ", name, " has shape ",
                      x.sizes());
    TORCH_CHECK(x.scalar_type() == dtype, name, " must have the dtype of query, ", dtype, ", but has ",
                x.scalar_type());
    TORCH_CHECK(x.device() == query.device(), name, " must be on the device of query, ", query.device(), ", but is on ",
                x.device());
  }
  TORCH_CHECK(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble,
              "query must be float16, bfloat16, float32 or float64, but is ", dtype);
  TORCH_CHECK(key.size(-1) == query.size(-1), "key must have the head dim of query, ", query.size(-1), ", but has ",
              key.size(-1));
  TORCH_CHECK(value.size(-2) == key.size(-2), "value must have the length of key, ", key.size(-2), ", but has ",
              value.size(-2));

  const auto scores = with_leading(leading(query.sizes(), 2), {"key", key}, query, enable_gqa);
  const auto batch = with_leading(scores, {"value", value}, query, enable_gqa);
  if (mask.defined()) {
    TORCH_CHECK(mask.scalar_type() == at::kBool || mask.scalar_type() == at::kFloat || mask.scalar_type() == dtype,
                "attn_mask must be bool, float32 or the dtype of query, ", dtype, ", but is ", mask.scalar_type());
    TORCH_CHECK(mask.device() == query.device(), "attn_mask must be on the device of query, ", query.device(),
                ", but is on ", mask.device());
    check_expands(followed_by(scores, {query.size(-2), key.size(-2)}), {{"attn_mask", mask}});
  }
  return followed_by(batch, {query.size(-2), value.size(-1)});
}

void check_dropout(double dropout_p) {
  TORCH_CHECK(dropout_p >= 0 && dropout_p <= 1, "dropout_p must be between 0 and 1, but is ", dropout_p);
}

Order attention_order(const Tensor& query, int64_t rank) {
  Order order = row_major(rank);
  if (query.dim() != rank || rank < kLowestFusedRank || rank > 4) return order;
  for (int64_t i = 0; i < rank - 1; ++i) {
    for (int64_t j = i + 1; j < rank - 1; ++j) {
      if (steps_along(query, i) && steps_along(query, j) && query.stride(order[i]) < query.stride(order[j])) {
        std::swap(order[i], order[j]);
      }
    }
  }
  return order;
}

bool needs_gradients(at::TensorList tensors) {
  const auto needs = [](const Tensor& x) { return x.defined() && x.requires_grad(); };
  return at::GradMode::is_enabled() && std::any_of(tensors.begin(), tensors.end(), needs);
}

Tensor flash_attn_infer(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& attn_mask,
                        bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const Tensor out = attend(query, key, value, or_undefined(attn_mask), 0, is_causal, scale, enable_gqa);
  return laid_out(out, attention_order(query, out.dim()));
}

// A call that Python's kernels could never take keeps the layout that PyTorch chooses, as it does in Python.
Tensor flash_attn(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& attn_mask,
                  double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  check_dropout(dropout_p);
  const Tensor mask = or_undefined(attn_mask);
  const bool trains = needs_gradients({query, key, value, mask});
  if (!trains && dropout_p == 0 && query.scalar_type() != at::kDouble) {
    return flash_attn_infer(query, key, value, attn_mask, is_causal, scale, enable_gqa);
  }
  return attend(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
}

// One row of blocks at a time, for which the mask is one over the keys.
Tensor block_sparse_attn(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& block_mask,
                         int64_t block_size, std::optional<double> scale) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "query, key and value must have 4 dims");
  const auto shape = attention_shape(query, key, value, Tensor(), true);
  TORCH_CHECK(key.size(0) == query.size(0) && leading(key.sizes(), 2) == leading(value.sizes(), 2),
              "key and value must have the batch size of query, and equally many heads");
  TORCH_CHECK(block_size == 64 || block_size == 128, "block_size must be 64 or 128, but is ", block_size);
  TORCH_CHECK(block_mask.scalar_type() == at::kBool, "block_mask must be bool, but is ", block_mask.scalar_type());
  TORCH_CHECK(block_mask.device() == query.device(), "block_mask must be on the device of query, ", query.device(),
              ", but is on ", block_mask.device());
  const auto blocks = [&](const Tensor& x) { return (x.size(2) + block_size - 1) / block_size; };
  const auto fits = [&](int64_t dim) { return block_mask.size(dim) == 1 || block_mask.size(dim) == shape[dim]; };
  TORCH_CHECK(block_mask.dim() == 4 && fits(0) && fits(1) && block_mask.size(2) == blocks(query) &&
                  block_mask.size(3) == blocks(key),
              "block_mask must have shape (", shape[0], " or 1, ", shape[1], " or 1, ", blocks(query), ", ",
              blocks(key), "), but has shape ", block_mask.sizes());

  std::vector<Tensor> rows{query.new_empty({shape[0], shape[1], 0, shape[3]})};
  for (int64_t row = 0; row < blocks(query); ++row) {
    const Tensor mask = block_mask.narrow(2, row, 1).repeat_interleave(block_size, 3).narrow(3, 0, key.size(2));
    const Tensor own = query.slice(2, row * block_size, (row + 1) * block_size);
    rows.push_back(attend(own, key, value, mask, 0, false, scale, key.size(1) != query.size(1)));
  }
  return laid_out(at::cat(rows, 2), attention_order(query, 4));
}

}  // namespace tunedops
