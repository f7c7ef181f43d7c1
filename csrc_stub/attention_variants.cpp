// _flash_attn_with_lse: a fused kernel where one takes the call, and otherwise the formula, a few rows at a time.

#include <ATen/SDPBackend.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/arange.h>

#include <algorithm>
#include <cmath>

#include "attention.h"
#include "checks.h"

namespace tunedops {
namespace {

constexpr int64_t kScoresAtOnce = 1 << 24;
// Fewer rows skip more of the keys outside a window, but take more launches.
constexpr int64_t kRowsAtOnce = 512;

// The query, key and value are (batch, heads, length, dim). The other tensors may be undefined.
struct Call {
  Tensor query, key, value, mask, slopes, sink;
  double scale, softcap;
  bool bottom_right;
  int64_t left, right;

  int64_t rows() const { return query.size(2); }
  int64_t keys() const { return key.size(2); }
  // The key on the first row's diagonal.
  int64_t diagonal() const { return bottom_right ? keys() - rows() : 0; }
  bool hides_left() const { return left >= 0 && left < diagonal() + rows() - 1; }
  bool hides_right() const { return right >= 0 && right < keys() - 1 - diagonal(); }
};

struct Attended {
  Tensor out, lse;

  Attended rows(int64_t start, int64_t end) const { return {out.slice(2, start, end), lse.slice(2, start, end)}; }
};

void check_dense(const char* name, const Tensor& x, const Tensor& query, at::ScalarType dtype, at::IntArrayRef shape) {
  const bool fits = x.defined() && x.scalar_type() == dtype && x.device() == query.device() && x.sizes() == shape;
  TORCH_CHECK(fits && x.is_contiguous(), name, " must be a contiguous torch.", dtype == at::kInt ? "int32" : "float32",
              " tensor of shape ", shape, " on ", query.device());
}

at::DimVector variant_shape(const Call& call, const Tensor& query_starts, const Tensor& key_starts) {
  const Tensor &query = call.query, &key = call.key, &value = call.value;
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "query, key and value must have 4 dims");
  const auto shape = attention_shape(query, key, value, call.mask, true);
  TORCH_CHECK(key.size(0) == query.size(0) && key.size(0) == value.size(0) && key.size(1) == value.size(1),
              "key and value must have the batch size of query, and equally many heads");
  int64_t sequences = query.size(0);
  if (query_starts.defined() || key_starts.defined()) {
    TORCH_CHECK(query_starts.defined() && !call.mask.defined() && sequences == 1,
                "packed sequences need query_starts, a batch of one and no attn_mask");
    sequences = std::max<int64_t>(query_starts.numel() - 1, 0);
    check_dense("query_starts", query_starts, query, at::kInt, {sequences + 1});
    check_dense("key_starts", key_starts, query, at::kInt, {sequences + 1});
  }
  if (call.slopes.defined()) {
    const at::DimVector both{sequences, query.size(1)};
    check_dense("slopes", call.slopes, query, at::kFloat, at::IntArrayRef(both).slice(call.slopes.dim() < 2));
  }
  if (call.sink.defined()) check_dense("sink", call.sink, query, at::kFloat, {query.size(1)});
  return shape;
}

// Contiguous rows that start on multiples of 16 bytes, and are not one row repeated.
bool has_rows(const Tensor& x) {
  for (int64_t dim = 0; dim < 3; ++dim) {
    if (x.size(dim) > 1 && (x.stride(dim) == 0 || x.stride(dim) * x.element_size() % 16 != 0)) return false;
  }
  return x.stride(3) == 1 && reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
}

// Only kernels whose log-sum-exp is known to be the natural one: the CPU's and NVIDIA's.
std::optional<Attended> by_fused_kernel(const Call& call) {
  const Tensor &query = call.query, &key = call.key, &value = call.value;
  const bool causal = call.hides_right();
  if (call.mask.defined() || call.slopes.defined() || call.softcap != 0 || call.hides_left()) return std::nullopt;
  // The kernels differ over where an oblong's diagonal lies, and scale their -inf too.
  if ((causal && (call.right != 0 || call.rows() != call.keys())) || !(call.scale > 0)) return std::nullopt;
  // Their log-sum-exp has no gradient.
  if (needs_gradients({query, key, value})) return std::nullopt;
  const int64_t dim = query.size(3);
  if (dim == 0 || dim != value.size(3)) return std::nullopt;
  if (!query.is_cpu()) {
    const bool nvidia = query.is_cuda() && !at::detail::getCUDAHooks().hasROCM();
    if (!nvidia || dim % 8 != 0 || dim > 128 || !has_rows(query) || !has_rows(key) || !has_rows(value)) {
      return std::nullopt;
    }
  }

  const auto first_two = [&](const auto& results) {
    return Attended{std::get<0>(results), std::get<1>(results).reshape(leading(query.sizes(), 1))};
  };
  const bool grouped = query.size(1) != key.size(1);
  switch (static_cast<at::SDPBackend>(at::_fused_sdp_choice(query, key, value, {}, 0, causal, call.scale, grouped))) {
    case at::SDPBackend::cudnn_attention:
      return first_two(
          at::_scaled_dot_product_cudnn_attention(query, key, value, {}, true, 0, causal, false, call.scale));
    case at::SDPBackend::flash_attention:
      if (query.is_cpu()) {
        // In 16 bits, x86's kernel takes a rough exponential, which would show in the float32 log-sum-exp.
        const auto wide = c10::promoteTypes(query.scalar_type(), at::kFloat);
        return first_two(at::_scaled_dot_product_flash_attention_for_cpu(query.to(wide), key.to(wide), value.to(wide),
                                                                         0, causal, {}, call.scale));
      }
      return first_two(at::_scaled_dot_product_flash_attention(query, key, value, 0.0, causal, false, call.scale));
    default:
      return std::nullopt;
  }
}

// Multiply each head of `x` by its group's matrix, without copying that for each.
Tensor times_shared(const Tensor& x, const Tensor& shared) {
  const int64_t rows = x.size(1) / shared.size(1) * x.size(2);
  return x.reshape({x.size(0), shared.size(1), rows, x.size(3)})
      .matmul(shared)
      .reshape(followed_by(leading(x.sizes(), 1), {shared.size(3)}));
}

// The rows from `start` up to `end`, or nothing if their windows hold no key. The key and value are already widened.
std::optional<Attended> by_formula(const Call& call, int64_t start, int64_t end) {
  const int64_t diagonal = call.diagonal();
  const int64_t first = call.hides_left() ? std::max<int64_t>(start + diagonal - call.left, 0) : 0;
  const int64_t last = call.hides_right() ? std::min(end + diagonal + call.right, call.keys()) : call.keys();
  if (first >= last) return std::nullopt;

  const Tensor query = call.query.slice(2, start, end).to(call.key.scalar_type());
  Tensor scores = times_shared(query, call.key.slice(2, first, last).mT()).mul(call.scale);
  if (call.softcap != 0) scores = scores.div(call.softcap).tanh().mul(call.softcap);
  const auto indices = query.options().dtype(at::kLong);
  const Tensor offset =
      at::arange(first, last, indices).sub(at::arange(start + diagonal, end + diagonal, indices).unsqueeze(1));
  if (call.slopes.defined()) scores = scores.sub(call.slopes.unsqueeze(-1).unsqueeze(-1).mul(offset.abs()));
  if (call.mask.defined()) {
    const auto all_scores = followed_by(leading(call.query.sizes(), 1), {call.keys()});
    const Tensor mask = call.mask.expand(all_scores).slice(2, start, end).slice(3, first, last);
    scores = mask.scalar_type() == at::kBool ? scores.where(mask, kHidden) : scores.add(mask);
  }
  if (call.hides_left()) scores = scores.masked_fill(offset.lt(-call.left), kHidden);
  if (call.hides_right()) scores = scores.masked_fill(offset.gt(call.right), kHidden);

  const Tensor top = scores.detach().amax(-1, true), empty = top.eq(kHidden);
  const Tensor weights = scores.sub(top.masked_fill(empty, 0)).exp();
  const Tensor total = weights.sum(-1, true).masked_fill(empty, 1);
  return Attended{times_shared(weights, call.value.slice(2, first, last)).div(total), top.add(total.log()).squeeze(-1)};
}

// A sink has no value, so it only takes a share of each row's weight.
void store(const Attended& into, Attended found, const Tensor& sink) {
  if (sink.defined()) {
    const Tensor score = sink.unsqueeze(-1).to(found.lse.scalar_type());
    const Tensor share = found.lse.sub(score).masked_fill(found.lse.eq(kHidden), kHidden).sigmoid();
    found = {found.out.mul(share.unsqueeze(-1)), found.lse.logaddexp(score)};
  }
  into.out.copy_(found.out);
  into.lse.copy_(found.lse);
}

// `into` starts as zeros and -inf.
void attend_into(const Attended& into, Call call) {
  if (into.lse.numel() == 0) return;
  if (call.sink.defined()) into.lse.copy_(call.sink.unsqueeze(-1));
  if (call.keys() == 0) return;
  if (const auto found = by_fused_kernel(call)) return store(into, *found, call.sink);

  call.key = call.key.to(into.lse.scalar_type()).contiguous();
  call.value = call.value.to(into.lse.scalar_type()).contiguous();
  const int64_t scores_per_row = call.query.size(0) * call.query.size(1) * call.keys();
  const int64_t step = std::clamp<int64_t>(kScoresAtOnce / scores_per_row, 1, kRowsAtOnce);
  for (int64_t start = 0; start < call.rows(); start += step) {
    const int64_t end = std::min(start + step, call.rows());
    if (const auto found = by_formula(call, start, end)) store(into.rows(start, end), *found, call.sink);
  }
}

// The host reads the offsets, since the alternative is to score every pair of tokens.
void attend_packed_into(const Attended& into, const Call& call, const Tensor& query_starts, const Tensor& key_starts) {
  // `slice` clamps the other end, and is empty for offsets that are out of order.
  const Tensor on_host[] = {query_starts.cpu().clamp_min(0), key_starts.cpu().clamp_min(0)};
  const int32_t *rows = on_host[0].const_data_ptr<int32_t>(), *keys = on_host[1].const_data_ptr<int32_t>();
  for (int64_t i = 0; i + 1 < query_starts.numel(); ++i) {
    Call sequence = call;
    sequence.query = call.query.slice(2, rows[i], rows[i + 1]);
    sequence.key = call.key.slice(2, keys[i], keys[i + 1]);
    sequence.value = call.value.slice(2, keys[i], keys[i + 1]);
    if (call.slopes.defined() && call.slopes.dim() == 2) sequence.slopes = call.slopes[i];
    attend_into(into.rows(rows[i], rows[i + 1]), sequence);
  }
}

}  // namespace

std::tuple<Tensor, Tensor> flash_attn_with_lse(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const OptionalTensor& attn_mask, const OptionalTensor& slopes,
                                               const OptionalTensor& sink, const OptionalTensor& /*seed*/,
                                               const OptionalTensor& query_starts, const OptionalTensor& key_starts,
                                               std::optional<double> scale, bool bottom_right, int64_t left,
                                               int64_t right, double softcap, double dropout_p,
                                               int64_t /*longest_query*/, int64_t /*longest_key*/,
                                               bool /*deterministic*/) {
  const double factor = scale.value_or(1 / std::sqrt(std::max<int64_t>(query.dim() ? query.size(-1) : 1, 1)));
  const Call call{query,  key,     value,        or_undefined(attn_mask), or_undefined(slopes), or_undefined(sink),
                  factor, softcap, bottom_right, left,                    right};
  const Tensor rows = or_undefined(query_starts), keys = or_undefined(key_starts);
  const auto shape = variant_shape(call, rows, keys);
  check_dropout(dropout_p);
  TORCH_CHECK_NOT_IMPLEMENTED(dropout_p == 0, "dropout_p must be 0 in the C++ stub, which is for inference, but is ",
                              dropout_p, ": export the model in eval mode, or import torch_tunedops");

  const auto precision = c10::promoteTypes(query.scalar_type(), at::kFloat);
  const Attended result{query.new_empty_strided(shape, dense_strides(shape, attention_order(query, 4))).zero_(),
                        query.new_full(leading(shape, 1), kHidden, precision)};
  if (rows.defined()) {
    attend_packed_into(result, call, rows, keys);
  } else {
    attend_into(result, call);
  }
  return {result.out, result.lse};
}

}  // namespace tunedops
