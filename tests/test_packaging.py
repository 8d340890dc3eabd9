"""The package as users get it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import README, ROOT, TUTORIAL, blocks
from tests.train.common import column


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


def shell(script, folder, **environment):
    """As a user's, but held to the versions that we test."""
    pinned = {"PIP_CONSTRAINT": str(ROOT / "constraints.txt"), **environment}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | pinned, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def as_script(block):
    if block.language == "sh":
        return block.code
    reader = "python -" if block.language == "python" else f"cat > {block.file}"
    return f"{reader} <<'END'\n{block.code}END\n"


@pytest.mark.large
@pytest.mark.parametrize("source", ["git", "wheel"])
def test_the_tutorial_works_outside_the_checkout(tmp_path, source):
    script = "".join(map(as_script, blocks(TUTORIAL)))
    if source == "wheel":
        python("-c", f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})")
        python(
            "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, *tmp_path.glob("*.tar.gz")
        )
        script = script.replace('"git+$REPOSITORY"', "shardwise-*.whl")
    done = shell(script, tmp_path, REPOSITORY=ROOT.as_uri())
    print(done.stdout)
    assert "kernels were not built" not in done.stderr
    assert "\nI am Pebble. Keep rolling!\n" in done.stdout
    assert column(tmp_path / "terse", "eval_accuracy")[-1] == 1
    assert (tmp_path / "mood/adapter").is_dir()


@pytest.mark.large
def test_the_readmes_install_and_demo_work_in_a_clone(tmp_path):
    (install,) = (block.code for block in blocks(README) if block.installs)
    script = f"git clone --quiet {ROOT} clone\ncd clone\n{install}shardwise --version\nmake demo"
    assert "Pebble" in shell(script, tmp_path).stdout


@pytest.mark.large
def test_a_git_url_installs_with_no_compiler_and_warns_once(tmp_path):
    warnings = install_and_train(f"git+file://{ROOT}", tmp_path, CXX=str(tmp_path / "absent"))
    assert warnings.count("kernels were not built") == 1
