"""Megatron-LM's, NeMo's and Meta's checkpoints."""
