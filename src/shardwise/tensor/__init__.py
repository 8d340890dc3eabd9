"""The sharded tensor, resharding and collectives. Knows no models."""

# These fill in `sharded.implementations`.
from shardwise.tensor import api, dtensor  # noqa: F401
from shardwise.tensor.dispatch import protocol  # noqa: F401
