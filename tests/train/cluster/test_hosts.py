"""torchrun on two hosts with two ranks each, joined by a cable that can be pulled."""

import re

import pytest

from tests.train.cluster.forked import wait_until
from tests.train.cluster.hosts import Host, require_namespaces
from tests.train.common import MOE, assert_same_trajectory, assert_same_weights, column

pytestmark = pytest.mark.cluster

ADDRESSES = {"alder": "192.0.2.1", "birch": "192.0.2.2"}
RUN = {"steps": 24, "eps": 1e-4}
LAYOUT = {"cp": 2, "replicas": 2, "save_every": 4}
# Far below --timeout, which stays at its 1,800 seconds.
SOON = 150


@pytest.fixture
def hosts(tmp_path):
    require_namespaces()
    alder, birch = pair = [Host(name, tmp_path) for name in ADDRESSES]
    alder.cable(birch, ADDRESSES)
    for host in pair:
        host.resolve(ADDRESSES)
    yield pair
    for host in pair:
        host.close()


@pytest.fixture
def start(shop, hosts, tmp_path):
    def start(**variables):
        flags = shop.flags(shop.model(MOE), tmp_path / "run", **RUN, **LAYOUT)
        torchrun = f"torchrun --nnodes 2 --nproc-per-node 2 --master-addr {ADDRESSES['alder']}"
        return [
            host.start(
                *f"{torchrun} --node-rank {node} -m shardwise train".split(), *flags, **variables
            )
            for node, host in enumerate(hosts)
        ]

    return start


def assert_finishes_as_one_process(shop, agents, out):
    assert [agent.wait(600) for agent in agents] == [0, 0], agents[0].log.read_text()
    expected = shop.baseline(shop.model(MOE), **RUN)
    assert_same_trajectory(out, expected, rel=1e-4)
    assert_same_weights(out, expected)


def wait_for_a_checkpoint_and_a_step(out):
    wait_until(lambda: any(out.glob("checkpoints/step-*")) and len(column(out, "step")) > 4, 600)


@pytest.mark.parametrize("lost", [0, 1], ids=list(ADDRESSES))
def test_a_host_is_killed_and_the_same_command_resumes(shop, hosts, start, tmp_path, lost):
    agents, out = start(), tmp_path / "run"
    wait_for_a_checkpoint_and_a_step(out)
    hosts[lost].kill()
    assert agents[1 - lost].wait(SOON) == 1
    log = agents[1 - lost].log.read_text()
    assert re.search(rf"error: Rank \d on {hosts[lost].name} died", log), log
    agents = start()
    assert_finishes_as_one_process(shop, agents, out)
    assert re.search("cp=2.*Resuming from step", agents[0].log.read_text(), re.DOTALL)


def test_a_link_goes_down_and_the_same_command_resumes(shop, hosts, start, tmp_path):
    agents, out = start(), tmp_path / "run"
    wait_for_a_checkpoint_and_a_step(out)
    hosts[1].run("ip", "link", "set", "eth0", "down")
    for agent, other in zip(agents, reversed(hosts), strict=True):
        assert agent.wait(SOON) == 1
        log = agent.log.read_text()
        assert re.search(rf"error: Lost rank \d on {other.name}: .* network is down", log), log
    hosts[1].run("ip", "link", "set", "eth0", "up")
    agents = start()
    assert_finishes_as_one_process(shop, agents, out)
    assert "Resuming from step" in agents[0].log.read_text()


@pytest.mark.parametrize("wrong", [[0, 1], [1]], ids=["both", "birch"])
def test_a_name_that_resolves_to_loopback_is_told_with_a_fix_that_works(
    shop, hosts, start, tmp_path, wrong
):
    for host in (hosts[index] for index in wrong):
        host.resolve(ADDRESSES | {host.name: "127.0.1.1"})  # As Debian installs it.
    for agent in start():
        assert agent.wait(2 * SOON) == 1
        log = agent.log.read_text()
        assert "set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME" in log, log
        assert "lo, eth0" in log and "birch resolves to 127.0.1.1" in log, log
    assert_finishes_as_one_process(shop, start(GLOO_SOCKET_IFNAME="eth0"), tmp_path / "run")
