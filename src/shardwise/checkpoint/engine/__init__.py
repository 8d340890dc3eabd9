"""Copies boxes from one description of tensors to another, in bounded buffers. Knows no format."""
