"""From what a rank raised, or how it died, to a message that names the fix."""

import os
import re
import signal
import socket
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import ip_address

import torch

from shardwise.errors import UsageError
from shardwise.train.faults import RunFailed
from shardwise.train.spec import TrainSpec

# torch, gloo and NCCL raise RuntimeError for all of these, so only their words tell them apart.
_NO_MEMORY = re.compile(
    "out of memory|DefaultCPUAllocator|bad_alloc|Failed to CUDA (c|m)alloc|STATUS_ALLOC_FAILED"
)
_NO_ROUTE = re.compile(
    "connectFullMesh|Unable to find (address|interface) for|no (socket|NCCL_SOCKET_IFNAME) "
    "interface found|socket(Start|Poll)Connect|ncclSocket(Init|Connect)"
)
_TIMED_OUT = re.compile("timed out|wait timeout|collective operation timeout", re.IGNORECASE)
_PEER_GONE = re.compile(
    "Connection (closed|reset) by|Connection was likely closed|Broken pipe|remote process exited"
)
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
PLAN_ADVICE = "`shardwise plan` finds the layouts that fit."
RAISE_TIMEOUT = "If a step or a save can take that long, raise --timeout."


@dataclass(frozen=True)
class Diagnosis:
    timeout: float
    memory_advice: str = PLAN_ADVICE
    suspects: tuple[str, ...] = ()
    """Each machine's `loopback_suspicion`. The rank that fails to connect may be on another."""

    @staticmethod
    def of(spec: TrainSpec) -> "Diagnosis":
        """It advises only what the run does not do yet."""
        options, rows = spec.options, spec.dims.micro_batch
        activations = [
            *["--recompute"] * (not options.recompute and not options.is_evaluation),
            *[f"--micro-batch {rows // 2}"] * (rows > 1),
            f"--cp {2 * spec.dims.cp}",
        ]
        weights = [
            "more ranks",
            *["fewer --replicas"] * (spec.dims.replicas > 1),
            *["--lora"] * (not spec.lora and not options.is_evaluation),
            *["--quantize"] * bool(spec.lora and not spec.quantized),
        ]
        return Diagnosis(
            options.timeout,
            f"For activations, try {' or '.join(activations)}. For weights, try "
            f"{' or '.join(weights)}. {PLAN_ADVICE}",
        )

    def error(self, error: Exception, rank: int) -> Exception:
        """The error as the user should see it: a traceback only if its cause is not understood."""
        # torch's pipeline wraps what a stage raises.
        if cause := next((x for x in (error, error.__cause__) if isinstance(x, UsageError)), None):
            return UsageError(str(cause))
        if isinstance(error, RunFailed):
            return error
        if said := lack_of_memory(error):
            return RunFailed(f"Rank {rank} ran out of memory. {self.memory_advice}\n\n{said}")
        if said := _saying(error, _NO_ROUTE):
            return RunFailed(f"Rank {rank} could not connect. {self._interface_advice()}\n\n{said}")
        if _saying(error, _TIMED_OUT):
            return RunFailed(
                f"The run stalled: rank {rank} waited {self.timeout:g} seconds for another rank. "
                + RAISE_TIMEOUT
            )
        if said := _saying(error, _PEER_GONE):
            return RunFailed(
                f"Rank {rank} lost its connection to another rank, whose log has the cause. Run "
                f"the same command again to go on from the last checkpoint.\n\n{said}"
            )
        details = "".join(traceback.format_exception(error)).rstrip()
        return RunFailed(f"Rank {rank} raised {type(error).__name__}: {error}\n\n{details}")

    def death(self, who: str, status: int | None, quiet: float) -> str:
        """`status` is None if only torchrun knows it. No step has ended for `quiet` seconds."""
        # NCCL's watchdog raises nothing: it aborts the process.
        if status in (None, -signal.SIGABRT) and quiet >= self.timeout:
            return (
                f"The run stalled: no step ended for {quiet:.0f} seconds, and then {who} died. "
                f"NCCL's watchdog aborts a rank that has waited {self.timeout:g} seconds for "
                f"another. {RAISE_TIMEOUT}"
            )
        name = who[0].upper() + who[1:]
        if status is None:
            return (
                f"{name} died, and its torchrun names the signal. Run the same command again to go "
                "on from the last checkpoint. The system sends SIGKILL when a machine or a job "
                f"runs out of memory. {self.memory_advice}"
            )
        if status >= 0:
            return f"{name} ended with status {status} before its work was done."
        hints = {
            signal.SIGKILL: f" The system does that when memory runs out. {self.memory_advice}",
            signal.SIGABRT: " A library does that on an error that it cannot raise, as NCCL's "
            "watchdog does on a fault of the GPU or the network. Its own lines are above.",
        }
        number = signal.Signals(-status)
        return f"{name} was killed by {number.name}.{hints.get(number, '')}"

    def _interface_advice(self) -> str:
        names = ", ".join(name for _, name in socket.if_nameindex())
        settings = (f"{name} is {os.environ.get(name) or 'not set'}" for name in _INTERFACES)
        resolved = dict.fromkeys([*self.suspects, _resolution(_own_addresses())])
        return (
            f"On every machine, set {' and '.join(_INTERFACES)} to the network interface that "
            f"reaches the others. {socket.gethostname()} has {names}, and there "
            f"{' and '.join(settings)}. Unless told, gloo listens on the address of the host's "
            f"name, or on loopback if it has none: {'; '.join(resolved)}."
        )


def loopback_suspicion() -> str | None:
    """What this machine's name resolves to, if gloo may then listen where no other can call."""
    if os.environ.get(_INTERFACES[0]):
        return None
    addresses = _own_addresses()
    is_reachable = addresses and not any(ip_address(each).is_loopback for each in addresses)
    return None if is_reachable else _resolution(addresses)


def lack_of_memory(error: BaseException) -> str | None:
    """What the allocator said, if it is the cause."""
    kinds = (torch.OutOfMemoryError, MemoryError)
    found = (f"{type(x).__name__}: {x}" for x in _causes(error) if isinstance(x, kinds))
    return next(found, None) or _saying(error, _NO_MEMORY)


def may_follow_anothers_failure(error: BaseException) -> bool:
    return any(_saying(error, words) for words in (_PEER_GONE, _NO_ROUTE))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _saying(error: BaseException, words: re.Pattern[str]) -> str | None:
    said = (str(each) for each in _causes(error) if isinstance(each, RuntimeError))
    return next(filter(words.search, said), None)


def _own_addresses() -> list[str]:
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return []
    return list(dict.fromkeys(str(each[4][0]) for each in found))


def _resolution(addresses: list[str]) -> str:
    return f"{socket.gethostname()} resolves to {', '.join(addresses) or 'nothing'}"
