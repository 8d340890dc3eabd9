"""One declaration per op, and one algorithm that infers layouts from it. No communication."""

# Each of these modules registers the ops that it declares.
from shardwise.rules.custom import declare_rule
from shardwise.rules.ops import (
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    kernels,  # noqa: F401
    layers,  # noqa: F401
    losses,  # noqa: F401
    pieces,  # noqa: F401
    products,  # noqa: F401
    randomness,  # noqa: F401
    reductions,  # noqa: F401
    views,  # noqa: F401
)
from shardwise.rules.registry import find_rule, operands_of, rule_for
from shardwise.rules.rule import Inferred, InferredGradient, Rule

__all__ = [
    "Inferred",
    "InferredGradient",
    "Rule",
    "declare_rule",
    "find_rule",
    "operands_of",
    "rule_for",
]
