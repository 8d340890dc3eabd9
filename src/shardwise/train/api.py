"""`sw.train` and `sw.evaluate`. The commands of those names only call them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardwise.errors import UsageError
from shardwise.options import pick
from shardwise.paths import StrPath, expanded
from shardwise.train.objectives import Objective
from shardwise.train.result import TrainResult

if TYPE_CHECKING:
    from shardwise.data.store.preparation import Given

# What says how to train, and so does not apply to an evaluation that shares its config file.
_OF_TRAINING = (
    *("out", "lora", "lora_alpha", "lora_targets", "lora_tokens", "freeze", "unfreeze", "merge"),
    *("optimizer", "recompute", "keep_best", "tracker", "tensorboard"),
)


def train(
    *,
    model: StrPath | None = None,
    data: Any = None,
    out: StrPath | None = None,
    objective: str | Objective | None = None,
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
    config: StrPath | None = None,
    **options: Any,
) -> TrainResult:
    """Fine-tune a model on any layout. Call it again with the same `out` to resume.

    It starts the processes that the layout needs, from a script or a notebook. Under torchrun,
    call it on every rank. A stop signal saves the step, and then raises KeyboardInterrupt.

    Args:
        model: a hub name, a checkpoint, a PEFT adapter, or a config.json for fresh weights.
        data: a path, a hub data set, a list of dicts or a `datasets.Dataset`; or a list of those.
        out: the run's folder.
        objective: "sft" (the default), "dpo", or a function `f(logprobs, sample)` that returns a
            sample's loss, or that and a dict of numbers to log.
        callbacks: each is called in this process with every step's metrics. If one returns True,
            the run saves, exports and stops. Under torchrun, those of rank 0 are called.
        config: a TOML or YAML file of options, which the keywords override.
        options: the flags of `shardwise train`, as in `lora=8` and `seq_len=2048`. `eval_data` is
            given like `data`, or as a dict that names each set.
    """
    # Imported here, so that `import shardwise` does not load the trainer.
    from shardwise.train.job import entry
    from shardwise.train.job.processes.watch import watching

    listed = [callbacks] if callable(callbacks) else list(callbacks or ())
    for each in (each for each in listed if not callable(each)):
        raise UsageError(f"A callback is a function of a step's metrics, but one is {each!r:.80}.")
    with watching() as watch:
        given = {"model": model, "data": data, "out": out, **options}
        values, in_memory = _values(config, objective, **given)
        return entry.train(*_options(values), in_memory, listed, watch)


def evaluate(
    *,
    model: StrPath | None = None,
    data: Any = None,
    objective: str | Objective | None = None,
    config: StrPath | None = None,
    **options: Any,
) -> dict[str, float]:
    """A model's validation metrics, named as a run logs them. It trains and writes nothing.

    It takes `train`'s arguments, so a run's config file serves. It scores `eval_data` and what
    `eval_split` holds out, or if neither is given, `data`. For DPO, name the `reference` that the
    model was trained from.
    """
    from shardwise.train.job import entry
    from shardwise.train.job.processes.watch import watching

    with watching() as watch:
        values, in_memory = _evaluation_values(config, objective, model, data, options)
        return entry.evaluate(*_options(values), in_memory, watch)


def _evaluation_values(
    config: StrPath | None,
    objective: str | Objective | None,
    model: StrPath | None,
    data: Any,
    options: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, list["Given"]]]:
    values, in_memory = _values(config, objective, model=model, data=data, **options)
    values = {key: value for key, value in values.items() if key not in _OF_TRAINING}
    if not values.get("eval_split"):
        # Data that is given here, and not by the file, is what its user wants scored.
        is_asked = data is not None and options.get("eval_data") is None
        scored = "eval_data" if values.get("eval_data") and not is_asked else "data"
        values |= {"eval_data": values.get(scored, ()), "data": (), "data_weights": ()}
        in_memory = {"eval_data": in_memory.get(scored, [])}
    if not values.get("data" if values.get("eval_split") else "eval_data"):
        raise UsageError("--data FILE is required, as a flag or in the config file.")
    if values.get("objective") == "dpo" and not values.get("reference"):
        raise UsageError("DPO scores a model against another. Name that one with --reference.")
    if values.get("quantize") and "quantize" not in options and not _is_of_base(config, values):
        del values["quantize"]
    return values | {"is_evaluation": True}, in_memory


def _is_of_base(config: StrPath | None, values: dict[str, Any]) -> bool:
    """Whether the model is the file's, or an adapter. A merged one has the decoded weights."""
    from shardwise.train.config_file import merged_values
    from shardwise.train.job.inputs.model import find_adapter

    names = [each.get("model") or "" for each in (values, merged_values(config, {}))]
    return len({expanded(name).resolve() for name in names}) == 1 or bool(find_adapter(names[0]))


def _options(values: dict[str, Any]) -> tuple[Any, Any]:
    from shardwise.data import DataOptions
    from shardwise.train.options import TrainOptions

    return pick(TrainOptions, values), pick(DataOptions, values)


def _values(
    config: StrPath | None, objective: str | Objective | None, **given: Any
) -> tuple[dict[str, Any], dict[str, list["Given"]]]:
    """The options by name, and the sources that the entries of the data options stand for."""
    from shardwise.train.config_file import merged_values

    given = {k: v for k, v in given.items() if v is not None or k not in ("model", "data", "out")}
    for name in ("model", "tokenizer", "reference", "base"):
        if not isinstance(given.get(name), str | os.PathLike | None):
            raise UsageError(
                f"{name} is a {type(given[name]).__name__}, but each process loads its own part, "
                "so it must be a hub name or a path. Write it with save_pretrained first."
            )
    in_memory = dict[str, list["Given"]]()
    for name in (name for name in ("data", "eval_data") if given.get(name) is not None):
        entries = list(_entries(given[name], name))
        given[name], in_memory[name] = [x for x, _ in entries], [x for _, x in entries]
    own = objective if callable(objective) else None
    if objective is not None:
        given["objective"] = None if own else objective
    return merged_values(config, given) | {"own_objective": own}, in_memory


def _entries(data: Any, name: str) -> Iterator[tuple[str, "Given"]]:
    from shardwise.data.read.sources import Named, is_table

    def is_rows(value: Any) -> bool:
        """A row is a dict, or a bare list of messages."""
        if not isinstance(value, list | tuple):
            return is_table(value)
        first = value[0] if value else {}
        is_chat = isinstance(first, list) and any(
            isinstance(x, Mapping) and "role" in x for x in first
        )
        return is_chat or (isinstance(first, Mapping) and not is_table(first))

    if isinstance(data, list | tuple) and not is_rows(data):
        sources = {f"{name}_{index}": each for index, each in enumerate(data)}
    elif name == "eval_data" and isinstance(data, Mapping) and not is_table(data):
        sources = {str(key): each for key, each in data.items()}
    else:
        sources = {name: data} if not isinstance(data, list | tuple) or data else {}
    for label, source in sources.items():
        if isinstance(source, str | os.PathLike):
            yield label if isinstance(data, Mapping) else os.fspath(source), os.fspath(source)
        elif is_rows(source):
            yield label, Named(source, label)
        else:
            raise UsageError(
                f"{label} is a {type(source).__name__}, but must be a path, a hub name, a list of "
                "dicts or a datasets.Dataset. A stream has no length or order to resume by. A dict "
                "of columns, such as a Dataset's slice, goes through Dataset.from_dict, and a "
                "DataFrame gives its rows with to_dict('records')."
            )
