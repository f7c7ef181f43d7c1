"""The built-in ops. Importing an op's module registers it."""

import torch_tunedops.ops.attention.block_sparse
import torch_tunedops.ops.attention.op
import torch_tunedops.ops.attention.skipping.op
import torch_tunedops.ops.attention.with_lse
import torch_tunedops.ops.conv.op
import torch_tunedops.ops.matmul.op
import torch_tunedops.ops.scaled_linear.op
import torch_tunedops.ops.vector.elementwise.op
import torch_tunedops.ops.vector.group_norm.op
import torch_tunedops.ops.vector.norm.op
import torch_tunedops.ops.vector.rope.op  # noqa: F401
