"""The code blocks of the pages that a new user follows."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
README, TUTORIAL, RECIPES = "README.md", "docs/tutorial.md", "examples/README.md"


class Block(NamedTuple):
    language: str
    code: str
    file: str | None
    """The name under which the text before it says to save it."""

    @property
    def installs(self):
        return "pip install" in self.code

    @property
    def commands(self):
        return self.code.replace("\\\n", "").splitlines()


def blocks(page):
    found = re.findall(r"(?s)(.*?)```(\w*)\n(.*?)```", (ROOT / page).read_text())
    return [
        Block(
            language, code, re.findall(r"`(\S+\.toml)`", before)[-1] if language == "toml" else None
        )
        for before, language, code in found
    ]
