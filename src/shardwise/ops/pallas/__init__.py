"""Grouped matmul for TPUs, in JAX alone. `ops/gmm/pallas.py` brings torch's tensors here.

Sizes: m rows, g groups, k and n. `bounds` is as in `ops/gmm/bounds.py`, but int32. Whatever is
computed from it stays on the device, so new group sizes never cause a new trace.
"""
