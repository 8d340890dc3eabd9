"""From a configuration to transformers' model of it."""

import contextlib
import copy
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shardwise import compat
from shardwise.errors import UsageError, did_you_mean
from shardwise.model import facts
from shardwise.options import MOST_DEPTH

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

QUANTIZATION = "quantization_config"
_MOST_MODULES = {
    r"(n|num|num_hidden|decoder)_(layers?|blocks)": 1 << 12,
    r"(n|num)_\w*experts": 1 << 16,
}


def make_config(values: Mapping[str, Any], label: str) -> "PreTrainedConfig":
    """The configuration of a causal language model, from the contents of its `config.json`."""
    import transformers

    model_type, known = values.get("model_type"), list(transformers.CONFIG_MAPPING.keys())
    if model_type not in known:
        raise UsageError(
            f"{label} has model_type {model_type!r}, which transformers {transformers.__version__} "
            f"does not know.{did_you_mean(str(model_type), known)} A newer transformers may; code "
            "that comes with a model is never run."
        )
    _check_limits(values, label)
    # Only a file gets all of transformers' reading: it may name another type than it is loaded as.
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        Path(folder, "config.json").write_text(json.dumps(unquantized(values)))
        try:
            with quietly():
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise classes of their own.
            raise UsageError(
                f"transformers refuses the configuration of {label}: {error}"
            ) from None
    config.name_or_path = ""
    model_class(config)
    return config


def quantization_of(values: Mapping[str, Any]) -> Any:
    """A multimodal model may keep it with its text model's settings."""
    text = values.get("text_config")
    return values.get(QUANTIZATION) or (text.get(QUANTIZATION) if isinstance(text, dict) else None)


def unquantized(values: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration of the decoded weights."""
    kept = {key: value for key, value in values.items() if key != QUANTIZATION}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = {key: value for key, value in text.items() if key != QUANTIZATION}
    return kept


def _check_limits(values: Mapping[str, Any], label: str) -> None:
    """transformers builds each layer, and often each expert, even on the meta device."""
    level: list[tuple[str, Any]] = list(values.items())
    for _ in range(MOST_DEPTH):
        for key, value in level:
            for pattern, most in _MOST_MODULES.items():
                if isinstance(value, int) and value > most and re.fullmatch(pattern, key):
                    raise UsageError(f"{label} has {key}={value}, past the limit of {most:,}.")
        inner = (
            x.items() if isinstance(x, dict) else enumerate(x)
            for _, x in level
            if isinstance(x, dict | list)
        )
        level = [(str(key), value) for items in inner for key, value in items]
    if level:
        raise UsageError(f"{label} is nested past the limit of {MOST_DEPTH} levels.")


def model_class(config: "PreTrainedConfig") -> "type[PreTrainedModel]":
    """The class that holds all of the model's weights: of a multimodal model, its wrapper."""
    import transformers

    mappings: list[Any] = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if not config.is_encoder_decoder:
        mappings.insert(0, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise UsageError(
        f"transformers has no causal language model of type {config.model_type!r}. "
        "Shardwise trains models that predict the next token, with no encoder."
    )


def causal_class(config: "PreTrainedConfig") -> "type[PreTrainedModel] | None":
    """What `AutoModelForCausalLM` builds. Of some wrappers, that is the text model alone."""
    import transformers

    mapping: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return mapping.get(type(config), None)


def build_model(
    config: "PreTrainedConfig",
    dtype: torch.dtype = torch.float32,
    *,
    device: str = "meta",
    kind: "type[PreTrainedModel] | None" = None,
) -> Any:
    """transformers' plain model, with eager attention and experts and with no randomness."""
    from transformers.initialization import no_init_weights

    config = copy.deepcopy(config)
    trains = config.model_type in facts.TRAINING_MODE
    for each in (config, text_config(config)):
        each.output_hidden_states = each.output_attentions = False
        if getattr(each, "output_router_logits", False):
            each.output_router_logits = False
    kind = kind or model_class(config)
    try:
        with torch.device(device), quietly():
            if device != "meta":
                return compat.eager_model(kind, config, dtype).train(trains)
            # Draws on the meta device take most of the time, and give nothing.
            with no_init_weights():
                model = compat.eager_model(kind, config, dtype)
            model.tie_weights()
            return model.train(trains)
    except Exception as error:
        raise UsageError(
            f"transformers cannot build a {kind.__name__} from this configuration: {brief(error)}"
        ) from error


def text_config(config: "PreTrainedConfig") -> Any:
    """Not a copy, which `get_text_config` makes of an encoder-decoder's."""
    return config.get_text_config(decoder=True) if config.sub_configs else config


def setting(config: "PreTrainedConfig", spellings: Sequence[str]) -> int:
    """A size of the text model under the first of its names that is set, or 0."""
    text = text_config(config)
    values = text.to_dict()
    found = (values.get(text.attribute_map.get(key, key)) for key in spellings)
    sizes = (max(value) if isinstance(value, list) else value for value in found if value)
    return next(sizes, 0)


def random_settings(config: "PreTrainedConfig") -> dict[str, float]:
    """The dropout and noise that the text model asks for in training."""
    return {
        key: value
        for key, value in text_config(config).to_dict().items()
        if facts.RANDOM_IN_TRAINING.search(key) and isinstance(value, float) and value
        if not key.startswith(("summary", "classifier"))
    }


def brief(error: BaseException) -> str:
    """One line for an error from inside a model."""
    text = " ".join(str(error).split())[:200]
    return text if isinstance(error, UsageError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What transformers says of a stand-in for the user's model would only mislead."""
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            # Ours, such as of slow kernels, are given only once, and that may be here.
            warnings.filterwarnings("default", message="Shardwise")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
