import sys

import pytest

import shardwise as sw
from shardwise.cli.main import main
from tests.checkpoint.common import saved_model

# Every Megatron degree up to 4 divides these, and no two sizes coincide.
EVEN = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "hidden_size": 24,
    "intermediate_size": 28,
    "num_hidden_layers": 4,
}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A Hugging Face checkpoint that no test may change."""
    folder = tmp_path_factory.mktemp("llama")
    saved_model(folder, "llama", **EVEN)
    return folder


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    saved_model(folder, "mixtral", **EVEN, num_local_experts=4)
    return folder


@pytest.fixture
def convert(tmp_path):
    """Converts to a new path, and returns that."""
    targets = (tmp_path / f"converted-{number}" for number in range(10_000))

    def run(source, **options):
        sw.convert_checkpoint(source, target := next(targets), **options)
        return target

    return run


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line, and returns its exit status and all that it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["shardwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
