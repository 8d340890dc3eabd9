"""Finding the special tokens of the data that the model has never learned.

LoRA freezes the embedding and the head, so it could never learn to write such a token.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from shardwise.checkpoint.engine.lazy import LazyTensor, chunks
from shardwise.errors import UsageError
from shardwise.model.configs import quietly
from shardwise.train.job.inputs.source import Origin
from shardwise.train.spec import TrainSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Rows that no text ever chose got the same updates, or decayed to zero. As a share of a usual row's
# length, the nearest other is 0.02 away in SmolLM2-135M, and over 0.1 once it is instruction-tuned.
_ALIKE = 0.05
_ROLES = ("system", "user", "assistant", "user", "assistant")


def unlearned_tokens(
    origin: Origin,
    spec: TrainSpec,
    tokenizer: "PreTrainedTokenizerBase",
    candidates: Sequence[int],
    template: str | None,
) -> list[int]:
    """Of the `candidates`. `template` is the text of one that replaces the model's own."""
    if origin.config_file or not candidates:
        return []
    found = set(_new_to_model(origin, tokenizer, candidates, template))
    for weight in filter(None, map(origin.stored.tensors.get, spec.token_weights)):
        if stored := [id_ for id_ in candidates if id_ < weight.shape[0]]:
            found.update(_indistinct(weight, stored))
    return sorted(found)


def _new_to_model(
    origin: Origin,
    tokenizer: "PreTrainedTokenizerBase",
    candidates: Sequence[int],
    template: str | None,
) -> list[int]:
    """Those that the model's own tokenizer lacks, or that only the new template prints."""
    try:
        own = origin.tokenizer()
    except UsageError:
        return []
    known = f"{own.chat_template} {own.bos_token} {own.eos_token}"
    for roles in (_ROLES, _ROLES[1:]) if own.chat_template else ():
        messages = [{"role": role, "content": "-"} for role in roles]
        with contextlib.suppress(Exception), quietly():  # A template can fail in any way.
            known += str(own.apply_chat_template(messages, tokenize=False))
    vocabulary, texts = own.get_vocab(), tokenizer.convert_ids_to_tokens(list(candidates))
    return [
        id_
        for id_, text in zip(candidates, texts, strict=True)
        if vocabulary.get(text) != id_ or (text in (template or "") and text not in known)
        if text.strip()
    ]


def _indistinct(weight: LazyTensor, ids: Sequence[int]) -> list[int]:
    """The rows that are all but zero, or all but equal to another row."""
    rows = weight.rows(ids)
    nearest, lengths = rows.norm(dim=1), []
    for box in chunks(weight.box):
        others = weight.load(box, torch.float32)
        distances = torch.cdist(rows, others)
        distances[torch.tensor(ids)[:, None] == torch.arange(box.start[0], box.stop[0])] = torch.inf
        nearest = nearest.minimum(distances.amin(dim=1))
        lengths.append(others.norm(dim=1))
    is_alike = nearest < _ALIKE * torch.cat(lengths).median()
    return [id_ for id_, alike in zip(ids, is_alike.tolist(), strict=True) if alike]
