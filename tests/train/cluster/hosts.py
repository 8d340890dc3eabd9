"""Hosts on this machine: namespaces with their own network, name and /etc/hosts.

None has a way out: it has loopback, and at most a cable to another.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

_NAMESPACES = ["--net", "--uts", "--mount"]


def require_namespaces():
    if absent := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(absent)}, from util-linux and iproute2")
    cable = "ip link add eth0 type veth peer name eth1"
    tried = subprocess.run(
        ["unshare", *_NAMESPACES, *cable.split()], capture_output=True, text=True
    )
    if tried.returncode:
        pytest.skip(f"network namespaces are not permitted here: {tried.stderr.strip()}")


class Host:
    def __init__(self, name, folder):
        self.name, self._folder, self._started = name, folder, []
        self.resolve({})
        # The namespaces last while a process is in them, and this one ends with its input.
        self._holder = subprocess.Popen(
            ["unshare", *_NAMESPACES, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        os.write(self._holder.stdin.fileno(), b"\n")
        assert self._holder.stdout.readline()
        self.run("hostname", name)
        self.run("mount", "--bind", folder / f"{name}.hosts", "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")

    def resolve(self, addresses):
        lines = (f"{at} {name}\n" for name, at in {"localhost": "127.0.0.1", **addresses}.items())
        (self._folder / f"{self.name}.hosts").write_text("".join(lines))

    def cable(self, other, addresses):
        peer = ["peer", "name", "eth0", "netns", other._holder.pid]
        self.run("ip", "link", "add", "eth0", "type", "veth", *peer)
        for host in (self, other):
            host.run("ip", "address", "add", f"{addresses[host.name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")

    def run(self, *command, **variables):
        how = {"env": _environment(variables), "capture_output": True, "text": True}
        done = subprocess.run(self._entered(command), **how)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command, **variables):
        """The process has its output's file as `log`."""
        log = self._folder / f"{self.name}-{len(self._started)}.log"
        with log.open("w") as file:
            how = {"env": _environment(variables), "stdout": file, "stderr": file}
            self._started.append(subprocess.Popen(self._entered(command), **how))
        self._started[-1].log = log
        return self._started[-1]

    def kill(self):
        """All that was started here, at one stroke."""
        roots = [psutil.Process(each.pid) for each in self._started if each.poll() is None]
        family = [each for root in roots for each in (root, *root.children(recursive=True))]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)
        for each in self._started:
            each.wait()

    def close(self):
        self.kill()
        self._holder.communicate()

    def _entered(self, command):
        where = [f"--target={self._holder.pid}", *_NAMESPACES, f"--wd={Path.cwd()}"]
        return ["nsenter", *where, *map(str, command)]


def _environment(variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    kept = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    return kept | {"PATH": path, "OMP_NUM_THREADS": "1"} | variables
