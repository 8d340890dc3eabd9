"""Does all that needs a real TPU: compiles the Pallas kernels, checks them and times them.

It runs from a bare checkout, with the machine's own JAX and torch, and TorchTPU if that is there.
The exit status is 0 if every step passed, 1 if one did not, and 2 if there is no TPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import timeit
import traceback
from functools import partial
from importlib.util import find_spec

NO_TPU = 2


def attempt(steps):
    """Runs {name: function}, and returns the exit status."""
    failed = False
    for name, step in steps.items():
        try:
            print(f"ok      {name}  {step() or ''}", flush=True)
        except Exception:
            failed = True
            print(f"FAILED  {name}\n{traceback.format_exc(limit=-3)}", flush=True)
    return int(failed)


def with_jax(rehearse):
    import jax

    from tests.ops.pallas.cases import EDGES, MODELS, check

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    if jax.default_backend() != "tpu" and not rehearse:
        print("JAX finds no TPU. On a machine with one, run: pip install 'jax[tpu]'")
        return NO_TPU
    models = {"a small model": (256, 128, 128, 4)} if rehearse else MODELS
    steps = {name: partial(check, case) for name, case in EDGES.items()}
    steps |= {name: partial(beside_peers, *shape, rehearse) for name, shape in models.items()}
    return attempt(steps)


def beside_peers(m, k, n, groups, rehearse):
    """Forward and backward in bf16: equal to ragged_dot's, then timed beside it and megablox."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.experimental.pallas.ops.tpu import megablox

    import shardwise.jax as sj

    random = np.random.default_rng(0)
    sizes = np.int32(random.multinomial(m, random.dirichlet(np.full(groups, 4.0))))
    shapes = enumerate([(m, k), (groups, k, n), (m, n)])
    arrays = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in shapes]
    arrays.append(jnp.asarray(sizes))

    def step(product, **options):
        def run(lhs, rhs, grad, sizes):
            times = partial(product, group_sizes=sizes, preferred_element_type=lhs.dtype, **options)
            out, back = jax.vjp(times, lhs, rhs)
            return out, *back(grad)

        return jax.jit(run)

    @jax.jit
    def is_close(found, want):
        """Each element, to one bf16 step and the order of an fp32 sum."""
        found, want = jnp.float32(found), jnp.float32(want)
        return (abs(found - want) <= abs(want) / 128 + 1e-5 * abs(want).max()).all()

    steps = {"Shardwise": step(sj.gmm), "ragged_dot": step(jax.lax.ragged_dot)}
    assert all(map(is_close, *(run(*arrays) for run in steps.values()))), "ragged_dot differs"
    for tiling in [(128, 128, 128), (512, 1024, 1024)]:
        fitted = tuple(map(min, tiling, (m, max(k, 128), max(n, 128))))
        steps[f"megablox {fitted}"] = step(megablox.gmm, tiling=fitted, interpret=rehearse)

    def speed(run):
        try:
            seconds = timeit.repeat(lambda: jax.block_until_ready(run(*arrays)), repeat=9, number=1)
        except Exception:  # A peer's tiles may not fit this chip.
            return "failed"
        return f"{6 * m * k * n / statistics.median(seconds) / 1e12:.1f}"

    return "TFLOP/s: " + ", ".join(f"{name} {speed(run)}" for name, run in steps.items())


def with_torch_tpu(rehearse):
    import torch

    import shardwise as sw
    from tests.ops.matmul import suite

    device = "cpu" if rehearse else "tpu"

    def experts(dtype):
        """The first call runs the trial of gmm and tgmm, and raises if they fail it."""
        torch.manual_seed(0)
        ids, inputs = suite.layer(tokens=300, count=4, width=272, inner=144, dtype=dtype)

        def ours(x, *rest):
            return sw.experts(*(t.to(device) for t in (x, ids, *rest)), backend="pallas").cpu()

        grad = suite.random((300, 272), dtype).detach()
        suite.assert_layers_match(
            ours, lambda x, *r: suite.experts_oracle(x, ids, *r), inputs, grad
        )

    return attempt({f"experts in {dtype}": partial(experts, dtype) for dtype in suite.DTYPES})


PARTS = {"jax": with_jax, "torch": with_torch_tpu}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="interpret small shapes on the CPU")
    parser.add_argument("--part", choices=PARTS, help="run only this part, in this process")
    options = parser.parse_args()
    if options.part:
        return PARTS[options.part](options.rehearse)

    def run(part, **environment):
        """In a process of its own, since only one runtime at a time can hold a TPU."""
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--part", part]
        return subprocess.run(command, env=os.environ | environment).returncode

    on_cpu = {"JAX_PLATFORMS": "cpu"} if options.rehearse else {}
    status = run("jax", TORCH_DEVICE_BACKEND_AUTOLOAD="0", **on_cpu)
    if status == NO_TPU:
        return NO_TPU
    if options.rehearse or find_spec("torch_tpu"):
        status |= run("torch", JAX_PLATFORMS="cpu")
    else:
        print("SKIPPED TorchTPU, which is not installed")
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())
