"""The package as users get it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_importing_loads_no_heavy_library():
    code = "import sys, shardwise.apex, shardwise.xla\n"
    code += "print({'transformers', 'triton', 'jax'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def install_and_train(package, folder, **environment):
    """Returns the run's warnings. With -S, Python cannot see the checkout's editable install."""
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", package, **environment)
    libraries = str(Path(pytest.__file__).parents[1])
    flags = ["--model", ROOT / "examples/tiny-mixtral", "--data", ROOT / "examples/chat.jsonl"]
    flags += ["--out", folder / "run", "--steps", 2, "--seq-len", 192]
    path = os.pathsep.join([str(folder / "site"), libraries])
    done = python("-S", "-m", "shardwise", "train", *flags, cwd=folder, PYTHONPATH=path)
    assert (folder / "run/model/model.safetensors").is_file()
    return done.stderr


@pytest.mark.large
def test_a_wheel_made_from_the_sdist_trains_on_the_native_kernels(tmp_path):
    python("-c", f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})")
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, *tmp_path.glob("*.tar.gz"))
    assert "Warning" not in install_and_train(*tmp_path.glob("*.whl"), tmp_path)


@pytest.mark.large
def test_a_git_url_installs_with_no_compiler_and_warns_once(tmp_path):
    warnings = install_and_train(f"git+file://{ROOT}", tmp_path, CXX=str(tmp_path / "absent"))
    assert warnings.count("kernels were not built") == 1
