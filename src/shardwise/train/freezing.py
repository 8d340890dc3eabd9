"""Which of a model's own weights train, by `--freeze` and `--unfreeze`."""

import itertools
import re
from collections.abc import Iterator

from torch import nn

from shardwise.errors import UsageError, did_you_mean
from shardwise.model.patterns import matches
from shardwise.model.structure import Structure, aliases, within
from shardwise.options import flag
from shardwise.train.options import TrainOptions, comma_separated

_RANGE = re.compile(r"(\d{1,4})-(\d{1,4})")


def named_by(
    option: str, options: TrainOptions, model: nn.Module, structure: Structure
) -> set[str]:
    """The weights that an option's patterns name. A tied one has its first name."""
    tied, found = aliases(model), set[str]()
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, _ in named if not within(name, structure.towers)]
    for given in comma_separated(getattr(options, option)):
        pattern = {"embedding": structure.embedding, "head": structure.head}.get(given) or given
        own = {name for each in _spelled_out(pattern) for name in names if _is_in(name, each)}
        if not own:
            words = {word for name in names for word in name.split(".")}
            raise UsageError(
                f"{flag(option)} {given!r} matches no weight of this model."
                f"{did_you_mean(given, words)} Give embedding, head, or a part of a name such as "
                f"{names[len(names) // 2]}, with * for any text."
            )
        found |= {tied.get(name, name) for name in own}
    return found


def frozen_weights(options: TrainOptions, model: nn.Module, structure: Structure) -> frozenset[str]:
    """With LoRA, those that get an update beside them count as frozen."""
    frozen, whole = (named_by(each, options, model, structure) for each in ("freeze", "unfreeze"))
    names = {name for name, _ in model.named_parameters() if not within(name, structure.towers)}
    if options.is_evaluation:
        return frozenset(names)
    if options.lora:
        for name in sorted(whole):
            _check_module_is_whole(name, names - whole)
        return frozenset(names - whole)
    if whole and not frozen:
        raise UsageError("--unfreeze needs --lora or --freeze: without them, everything trains.")
    if names <= frozen - whole:
        raise UsageError("--freeze leaves nothing to train. Name less, or add --unfreeze.")
    return frozenset(frozen - whole)


def _check_module_is_whole(name: str, frozen: set[str]) -> None:
    module = name.rpartition(".")[0]
    if left := min((each for each in frozen if within(each, [module])), default=None):
        raise UsageError(
            f"--unfreeze takes {name} but not {left}, and a PEFT adapter holds only whole "
            f"modules. Name all of {module}."
        )


def _is_in(name: str, pattern: str) -> bool:
    return matches(name, pattern) or matches(name, f"{pattern}.*")


def _spelled_out(pattern: str) -> Iterator[str]:
    """`layers.0-2` is three patterns. Only the first range counts as one."""
    parts = pattern.split(".")
    for at, part in enumerate(parts):
        if span := _RANGE.fullmatch(part):
            numbers = range(int(span[1]), int(span[2]) + 1)
            return (".".join([*parts[:at], str(n), *parts[at + 1 :]]) for n in numbers)
    return itertools.repeat(pattern, 1)
