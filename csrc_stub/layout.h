// Lay results out. Compiled code reads an op's result by the strides that Python's fake kernel gave, unchecked.
#pragma once

#include "ops.h"

namespace tunedops {

// The dims of a tensor, outermost in memory first.
using Order = at::DimVector;

Order row_major(int64_t rank);

// The order for a broadcast of `tensors`. The first that steps along both of two dims decides between them.
Order memory_order(int64_t rank, at::TensorList tensors);

// Whether `dim` has a place in memory: it has neither one entry nor a stride of zero.
bool steps_along(const Tensor& x, int64_t dim);

// The strides that store `shape` in `order` with no gaps.
at::DimVector dense_strides(at::IntArrayRef shape, const Order& order);

// Return `x` stored in `order` with no gaps, which takes a copy only if its own layout differs.
Tensor laid_out(const Tensor& x, const Order& order);
Tensor laid_out(const Tensor& x);

}  // namespace tunedops
