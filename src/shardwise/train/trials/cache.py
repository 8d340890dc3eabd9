"""A trial's findings on disk, for as long as nothing that they depend on changes."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.model.survey import Router, Survey
from shardwise.paths import cache_folder
from shardwise.train.spec import FastPaths, Findings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def remembered(config: "PreTrainedConfig", question: str, find: Callable[[], Findings]) -> Findings:
    """A cache that cannot be read or written costs only the trial's time. Refusals are not kept."""
    key = "\n".join([_code(), question, config.to_json_string(use_diff=False)])
    path = cache_folder() / "trials" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return _parsed(path.read_text())
    findings = find()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(dataclasses.asdict(findings)))
        draft.replace(path)
    return findings


def _parsed(text: str) -> Findings:
    values = json.loads(text)
    routers = {key: Router(*router) for key, router in values["survey"]["routers"].items()}
    survey, paths = Survey(**values["survey"] | {"routers": routers}), FastPaths(**values["paths"])
    return Findings(survey, paths, tuple(values["notes"]), values["depth"])


@functools.cache
def _code() -> str:
    """Our own source counts by content, since a checkout changes under one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return " ".join([digest.hexdigest(), version("torch"), version("transformers")])
