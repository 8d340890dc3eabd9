"""Shardwise's own training checkpoints."""
