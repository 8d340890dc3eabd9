"""Our kernels behind other libraries' interfaces."""

from shardwise.integrations import attention, experts

NAME = "shardwise"


def register_with_transformers() -> None:
    """Lets models take "shardwise" as `experts_implementation` and `attn_implementation`.

    Calling it again does no harm.
    """
    attention.register(NAME)
    experts.register(NAME)
