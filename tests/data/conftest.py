import json

import pytest

from shardwise.data import DataOptions, byte_tokenizer, prepare


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """Saves rows as JSONL, or text or bytes as they are, and prepares the file."""

    def load(content, name="data.jsonl", tokenizer=tokenizer, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare([path], tokenizer, DataOptions(**options))

    return load
