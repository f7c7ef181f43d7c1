#include "layout.h"

#include <algorithm>
#include <numeric>

namespace tunedops {
namespace {

// Dims count from the end here, as they do in a broadcast.
std::optional<bool> is_outside(int64_t a, int64_t b, at::TensorList tensors) {
  for (const Tensor& x : tensors) {
    if (std::min(a, b) >= -x.dim() && steps_along(x, a) && steps_along(x, b)) return x.stride(a) > x.stride(b);
  }
  return std::nullopt;
}

}  // namespace

Order row_major(int64_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order memory_order(int64_t rank, at::TensorList tensors) {
  Order order = row_major(rank);
  if (std::all_of(tensors.begin(), tensors.end(), [](const Tensor& x) { return x.is_contiguous(); })) return order;
  for (int64_t start = rank - 2; start >= 0; --start) {
    for (int64_t place = start, inner = start + 1; inner < rank; ++inner) {
      const auto outside = is_outside(order[inner] - rank, order[place] - rank, tensors);
      if (!outside.has_value()) continue;
      if (!*outside) break;
      std::swap(order[inner], order[place]);
      place = inner;
    }
  }
  return order;
}

bool steps_along(const Tensor& x, int64_t dim) { return x.size(dim) != 1 && x.stride(dim) != 0; }

at::DimVector dense_strides(at::IntArrayRef shape, const Order& order) {
  at::DimVector strides(order.size());
  int64_t step = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = step;
    step *= std::max<int64_t>(shape[*dim], 1);
  }
  return strides;
}

Tensor laid_out(const Tensor& x, const Order& order) {
  const auto strides = dense_strides(x.sizes(), order);
  const auto misplaced = [&](int64_t dim) { return x.size(dim) != 1 && x.stride(dim) != strides[dim]; };
  const bool moves = std::any_of(order.begin(), order.end(), misplaced);
  if (moves) return x.new_empty_strided(x.sizes(), strides).copy_(x);
  return x.strides().equals(strides) ? x : x.as_strided(x.sizes(), strides);
}

Tensor laid_out(const Tensor& x) { return laid_out(x, row_major(x.dim())); }

}  // namespace tunedops
