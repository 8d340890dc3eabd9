"""Sharded tensors, the collectives that move them, and models that run on them."""
