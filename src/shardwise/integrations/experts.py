"""`experts_implementation="shardwise"`, for every model that uses transformers' registry."""

from shardwise.model.experts import experts_forward


def register(name: str) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, experts_forward)
