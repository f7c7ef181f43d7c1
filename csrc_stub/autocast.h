// What autocast does to each public op's arguments. An op returns the dtype that its expression in ATen's ops would.
#pragma once

#include <ATen/core/stack.h>

namespace tunedops::autocast {

// Takes one call's arguments, and casts them in place.
using Policy = void (*)(c10::IValue* arguments);

void none(c10::IValue* arguments);
void flash_attn(c10::IValue* arguments);
void matmul(c10::IValue* arguments);
void linear(c10::IValue* arguments);
void scaled_linear(c10::IValue* arguments);
void gated_residual(c10::IValue* arguments);
void gated_activation(c10::IValue* arguments);
void rms_norm(c10::IValue* arguments);
void layer_norm(c10::IValue* arguments);
void rope(c10::IValue* arguments);
void group_norm(c10::IValue* arguments);

}  // namespace tunedops::autocast
