"""The experts of a mixture-of-experts layer.

Sizes: T tokens, K slots a token, S = T * K rows, E experts, H model width, F expert width.
"""

from shardwise.ops.experts.activations import activation_name
from shardwise.ops.experts.api import experts, lora_experts

__all__ = ["activation_name", "experts", "lora_experts"]
