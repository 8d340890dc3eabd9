"""A program written against a release keeps working. `interface.json` is what was released."""

import json
from pathlib import Path

import pytest

from tests.compatibility.interface import commands, python_names

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_released_call_still_binds(name):
    before, now = RELEASED["python"][name] or [], python_names()[name] or []
    by_position = [each for each in before if each[1].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    assert [each for each in before if each not in now] == []
    added = (each for each in now if each not in before and not each[1].startswith("VAR"))
    assert [name for name, _, default in added if default is None] == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_flag_is_still_taken_with_all_its_choices(command):
    now = commands()[command]
    for flag, choices in RELEASED["commands"][command].items():
        assert set(choices) <= set(now[flag]), flag
