"""One declaration per op, and one algorithm that infers layouts from it. No communication."""

from shardwise.rules.custom import declare_rule

# Each of these modules registers the ops that it declares.
from shardwise.rules.ops import (  # noqa: F401
    elementwise,
    indexing,
    kernels,
    layers,
    losses,
    pieces,
    products,
    randomness,
    reductions,
    sequences,
    views,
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
