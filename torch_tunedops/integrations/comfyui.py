"""The ComfyUI nodes: Tuned Attention and Tuned Optimize.

To install them, put a file with this line into ComfyUI's `custom_nodes` folder:

    from torch_tunedops.integrations.comfyui import *
"""

from torch_tunedops.integrations.comfyui_attention import TunedAttention
from torch_tunedops.integrations.comfyui_optimize import TunedOptimize

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

NODE_CLASS_MAPPINGS = {"TunedAttention": TunedAttention, "TunedOptimize": TunedOptimize}
NODE_DISPLAY_NAME_MAPPINGS = {"TunedAttention": "Tuned Attention", "TunedOptimize": "Tuned Optimize"}
