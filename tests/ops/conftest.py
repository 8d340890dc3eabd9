import pytest

from shardwise.ops import memory


@pytest.fixture
def every_result_is_large(monkeypatch):
    monkeypatch.setattr(memory, "SMALLEST", 1)
    memory.release()
    yield
    memory.release()
