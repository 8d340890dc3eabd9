"""Tokens on disk: the cache, packing and batch order."""
