import pytest

from tests.train.cluster.forked import Ranks
from tests.train.common import DENSE


@pytest.fixture
def ranks(shop, tmp_path):
    started = []

    def start(size, hook=None, out=tmp_path / "run", model=None, own=None, switches=(), **options):
        """`own` has the options in which a rank differs, by rank."""
        shared = {"model": model or shop.model(DENSE), "out": out, **options}
        flags = [shop.flags(**shared | (own or {}).get(rank, {})) for rank in range(size)]
        started.append(Ranks(tmp_path, [[*each, *switches] for each in flags], hook))
        return started[-1]

    yield start
    for each in started:
        each.close()
