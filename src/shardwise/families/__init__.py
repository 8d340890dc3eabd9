"""Per model family, what each parameter's dimensions mean. Data, with no model code."""

from shardwise.families.family import Config, Experts, Family, Projection, Sizes, Table
from shardwise.families.known import FAMILIES, family_of
from shardwise.families.patterns import lookup, matches

__all__ = [
    "FAMILIES",
    "Config",
    "Experts",
    "Family",
    "Projection",
    "Sizes",
    "Table",
    "family_of",
    "lookup",
    "matches",
]
