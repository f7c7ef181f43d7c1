"""Register every vector op."""

from torch_tunedops.ops.vector.elementwise.op import ADD, GATED_ACTIVATION, GATED_RESIDUAL
from torch_tunedops.ops.vector.group_norm.op import GROUP_NORM, GROUP_NORM_BACKWARD
from torch_tunedops.ops.vector.norm.op import LAYER_NORM, LAYER_NORM_BACKWARD, RMS_NORM, RMS_NORM_BACKWARD
from torch_tunedops.ops.vector.rope.op import ROPE

OPERATIONS = {
    operation.name: operation
    for operation in (
        ADD,
        GATED_RESIDUAL,
        GATED_ACTIVATION,
        RMS_NORM,
        RMS_NORM_BACKWARD,
        LAYER_NORM,
        LAYER_NORM_BACKWARD,
        ROPE,
        GROUP_NORM,
        GROUP_NORM_BACKWARD,
    )
}
