"""Frozen weights in 4 or 8 bits, which the products decode as they read them."""

from shardwise.ops.quantized.encodings import ENCODINGS, Encoding
from shardwise.ops.quantized.weight import QuantizedWeight, Weight, decoded, quantize

__all__ = ["ENCODINGS", "Encoding", "QuantizedWeight", "Weight", "decoded", "quantize"]
