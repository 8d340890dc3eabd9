"""What the benchmarks share: taking turns, the machine's limits, and the report."""

import argparse
import contextlib
import ctypes.util
import json
import multiprocessing
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from shardwise import compat
from shardwise.ops import memory, native

SPAWN = multiprocessing.get_context("spawn")
DEFAULT, BEST = "malloc", "tcmalloc, huge pages"
ALLOCATORS = (DEFAULT, "malloc, huge pages", "tcmalloc", BEST)
_PROBE_TASKS = 64


def parser(description):
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    options.add_argument("--json", type=Path, help="also write the results to this file")
    return options


def take_turns(contenders, rounds):
    """Each function's seconds in each round. Taking turns spreads the machine's noise evenly."""
    seconds = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - start)
    # The first two rounds warm up the allocator and the caches.
    return {name: times[2:] for name, times in seconds.items()}


def median(seconds):
    return statistics.median(seconds)


def speedup(ours, peer):
    """The median, over the rounds, of the peer's time divided by ours."""
    return median([theirs / mine for mine, theirs in zip(ours, peer, strict=True)])


@contextlib.contextmanager
def _allocating(allocator):
    """Processes that start inside get one of ALLOCATORS, which none can change once it runs."""
    settings = {"THP_MEM_ALLOC_ENABLE": str(int("huge pages" in allocator))}
    if "tcmalloc" in allocator:
        library = ctypes.util.find_library("tcmalloc_minimal")
        if library is None:
            raise SystemExit("The peers run under tcmalloc: install libtcmalloc-minimal4.")
        settings |= {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    with mock.patch.dict(os.environ, settings):
        yield


def in_new_process(function, *arguments, threads, allocator=BEST):
    with (
        _allocating(allocator),
        ProcessPoolExecutor(1, SPAWN, torch.set_num_threads, (threads,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def start(function, *arguments, threads, allocator):
    """As `in_new_process`, but returns the running process."""
    process = SPAWN.Process(target=_on_threads, args=(threads, function, *arguments))
    with _allocating(allocator):
        process.start()
    return process


def _on_threads(threads, function, *arguments):
    torch.set_num_threads(threads)
    function(*arguments)


def torch_is_tuned(dtype):
    """Where it is not, torch's plain 16-bit loops would take minutes in a benchmark."""
    return dtype == torch.float32 or compat.onednn_multiplies(dtype)


def multiply_adds(count, dtype):
    """A function that does this many multiply-adds as fast as the cores can."""
    results = torch.empty(_PROBE_TASKS)
    share = count // _PROBE_TASKS
    code = native.DTYPES[dtype]
    return lambda: native.call("probe_multiply", results, _PROBE_TASKS, share, 0.5, code)


def read_once(tensor):
    """A function that reads a contiguous tensor, of a multiple of 16 KiB, as fast as memory can."""
    results = torch.empty(_PROBE_TASKS)
    floats = tensor.nbytes // 4 // _PROBE_TASKS
    return lambda: native.call("probe_read", results, _PROBE_TASKS, floats, tensor)


def limits(dtype=torch.float32):
    """The measured peak in GFLOP/s and the memory's read bandwidth in GB/s: the best of 7 tries."""
    count, data = 2**31, memory.empty((2**27,), torch.float32).fill_(1)
    seconds = take_turns({"peak": multiply_adds(count, dtype), "read": read_once(data)}, 7)
    return {
        "peak GFLOP/s": 2 * count / min(seconds["peak"]) / 1e9,
        "memory GB/s": data.nbytes / min(seconds["read"]) / 1e9,
    }


def machine(threads):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {threads} threads, {native.instruction_set()}, torch {torch.__version__}"


def report(tables, options, description=None):
    """Print {title: rows}, where a row is {column: value}, and write it as JSON if asked."""
    console, description = Console(width=200, markup=False), description or machine(options.threads)
    console.print(description, highlight=False)
    for title, rows in tables.items():
        table = Table(title=title, title_justify="left", box=box.MARKDOWN)
        for column, value in rows[0].items():
            table.add_column(column, justify="left" if isinstance(value, str) else "right")
        for row in rows:
            table.add_row(*map(_cell, row.values()))
        console.print(table)
    if options.json:
        options.json.write_text(json.dumps({"machine": description, "tables": tables}, indent=2))


def _cell(value):
    if isinstance(value, float):
        return f"{value:.2f}" if value < 10 else f"{value:.0f}"
    return str(value)
