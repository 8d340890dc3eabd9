"""Our kernels behind other libraries' interfaces."""

from shardwise.integrations import attention

NAME = "shardwise"


def register_with_transformers() -> None:
    """Lets models take `attn_implementation="shardwise"`. Calling it again does no harm."""
    attention.register(NAME)
