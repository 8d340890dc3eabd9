import contextlib
import re
from pathlib import Path

from tests.pool import run

PAGE = Path(__file__).parents[2] / "docs" / "sharding.md"


def _run_in_order(blocks, folder):
    names = {}
    with contextlib.chdir(folder):
        for block in blocks:
            exec(block, names)


def test_the_examples_of_the_manual_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert blocks
    run(2, _run_in_order, blocks, tmp_path)
