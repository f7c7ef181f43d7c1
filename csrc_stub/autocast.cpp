#include "autocast.h"

#include <ATen/core/dispatch/Dispatcher.h>

// From ATen/autocast_mode.h, which includes all of ATen and would double the time to build.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}

namespace tunedops::autocast {
namespace {

bool is_floating(const c10::IValue& x) {
  return x.isTensor() && x.toTensor().defined() && x.toTensor().is_floating_point();
}

// The key of the autocast that would cast `x`, or Undefined. That takes a floating-point dtype short of float64.
c10::DispatchKey autocast_key(const c10::IValue& x) {
  if (!is_floating(x) || x.toTensor().scalar_type() == at::kDouble) return c10::DispatchKey::Undefined;
  const auto keys = x.toTensor().key_set() & c10::autocast_dispatch_keyset;
  return (keys - c10::impl::tls_local_dispatch_key_set().excluded_).highestPriorityTypeId();
}

void lower(c10::IValue* arguments, int count) {
  for (c10::IValue* x = arguments; x != arguments + count; ++x) {
    if (autocast_key(*x) == c10::DispatchKey::Undefined) continue;
    *x = x->toTensor().to(at::autocast::get_autocast_dtype(x->toTensor().device().type()));
  }
}

// Autocast runs PyTorch's norms in float32 on some devices and releases.
void as_input_of(const char* op, c10::IValue& x) {
  const auto key = autocast_key(x);
  if (key == c10::DispatchKey::Undefined) return;
  if (c10::Dispatcher::singleton().findSchemaOrThrow(op, "").hasKernelForDispatchKey(key)) {
    x = x.toTensor().to(at::kFloat);
  }
}

// Cast `x` to the dtype of its sum with `others`. A scalar tensor does not widen one with dims.
void promote(c10::IValue& x, std::vector<c10::IValue> others) {
  if (!is_floating(x)) return;
  others.push_back(x);
  std::optional<at::ScalarType> of_scalars, of_the_rest;
  for (const auto& other : others) {
    if (!is_floating(other)) continue;
    const at::Tensor& tensor = other.toTensor();
    auto& dtype = tensor.dim() ? of_the_rest : of_scalars;
    dtype = dtype ? c10::promoteTypes(*dtype, tensor.scalar_type()) : tensor.scalar_type();
  }
  x = x.toTensor().to(of_the_rest ? *of_the_rest : *of_scalars);
}

}  // namespace

void none(c10::IValue*) {}
void flash_attn(c10::IValue* arguments) { lower(arguments, 4); }
void matmul(c10::IValue* arguments) { lower(arguments, 2); }
// A gate and a residual are read in their own precision.
void linear(c10::IValue* arguments) { lower(arguments, 3); }
void gated_residual(c10::IValue* arguments) { promote(arguments[0], {arguments[1], arguments[2]}); }
void gated_activation(c10::IValue* arguments) { promote(arguments[0], {arguments[1]}); }
void rms_norm(c10::IValue* arguments) { as_input_of("aten::rms_norm", arguments[0]); }
void group_norm(c10::IValue* arguments) { as_input_of("aten::group_norm", arguments[0]); }

// The weight and its scale stay as they are.
void scaled_linear(c10::IValue* arguments) {
  lower(arguments, 1);
  lower(arguments + 3, 1);
}

void layer_norm(c10::IValue* arguments) {
  as_input_of("aten::layer_norm", arguments[0]);
  promote(arguments[0], {arguments[4], arguments[5]});
}

// Models cast the rotation back to the dtype of what they rotate, so only the norm counts.
void rope(c10::IValue* arguments) {
  if (is_floating(arguments[4])) as_input_of("aten::rms_norm", arguments[0]);
}

}  // namespace tunedops::autocast
