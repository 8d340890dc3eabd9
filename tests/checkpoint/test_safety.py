"""Nothing lost, nothing run."""

import errno
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tarfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import shardwise as sw
from shardwise.checkpoint import atomic_folder, sources
from shardwise.checkpoint.compare import compare
from shardwise.checkpoint.engine import output
from shardwise.checkpoint.summary import summarize
from tests.checkpoint.by_rank import LegacyNemo
from tests.checkpoint.common import (
    assert_same_bits,
    differences,
    edit_json,
    edit_rank_files,
    flip_bit,
    pack,
    rank_files,
    safetensors_in,
    saved_model,
)

NORM = "decoder.layers.0.input_layernorm.weight"


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_existing_target_needs_force(tmp_path, llama):
    (target := tmp_path / "out").mkdir()
    sw.convert_checkpoint(llama, target)  # An empty folder holds nothing to lose.
    before = snapshot(tmp_path)
    with pytest.raises(sw.UsageError, match="--force"):
        sw.convert_checkpoint(llama, target, to="nemo")
    assert snapshot(tmp_path) == before
    for to in ("nemo", "megatron"):
        sw.convert_checkpoint(llama, target, to=to, force=True)
        assert sources.read(target).format == to
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("target", ["a/source", "a/source/inside", "a", "link"])
def test_the_source_is_never_the_target(tmp_path, llama, target):
    source = shutil.copytree(llama, tmp_path / "a/source")
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    with pytest.raises(sw.UsageError, match="never written"):
        sw.convert_checkpoint(source, tmp_path / target, force=True)
    assert snapshot(tmp_path) == before


def test_what_the_source_links_to_is_never_the_target(tmp_path, llama):
    target = shutil.copytree(llama, tmp_path / "files")
    source = shutil.copytree(target, tmp_path / "links", copy_function=os.symlink)
    before = snapshot(tmp_path)
    with pytest.raises(sw.UsageError, match="link into the target"):
        sw.convert_checkpoint(source, target, to="megatron", force=True)
    assert snapshot(tmp_path) == before


def test_a_folder_that_is_in_use_is_not_replaced(tmp_path, llama, monkeypatch):
    for name in ("work/here", "volume"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work/here")
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "volume")
    before = snapshot(tmp_path)
    for target in (".", "..", tmp_path / "volume"):
        with pytest.raises(sw.UsageError, match="new path within it"):
            sw.convert_checkpoint(llama, target, force=True)
    assert snapshot(tmp_path) == before


def test_a_file_system_that_cannot_sync_folders(convert, llama, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", fsync)
    assert not differences(convert(llama, to="megatron"), llama)


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-dist", "nemo"])
def test_a_full_disk_leaves_the_old_target(tmp_path, llama, monkeypatch, to):
    sw.convert_checkpoint(llama, tmp_path / "out")
    before, write = snapshot(tmp_path), output._Sink.write

    def fill_up(sink, data):
        if sink.tell() > 30_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(sink, data)

    monkeypatch.setattr(output._Sink, "write", fill_up)
    with pytest.raises(sw.UsageError, match="No space left"):
        sw.convert_checkpoint(llama, tmp_path / "out", to=to, force=True)
    assert snapshot(tmp_path) == before


def test_a_kill_leaves_no_target_and_the_next_run_cleans_up(tmp_path, llama):
    script = """if True:
        import os, sys, shardwise as sw
        die = lambda done, total: done > total / 2 and os.kill(os.getpid(), 9)
        sw.convert_checkpoint(*sys.argv[1:], to="megatron", tp=2, progress=die)"""
    killed = subprocess.run([sys.executable, "-c", script, llama, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert [path.name for path in tmp_path.iterdir()] == [".out.partial"]
    sw.convert_checkpoint(llama, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_folder_that_was_moved_aside_when_the_process_died_comes_back(tmp_path):
    for name in ("old", "new"):
        (tmp_path / ".out.partial" / name / name).mkdir(parents=True)
    with pytest.raises(sw.UsageError, match="exists already"), atomic_folder(tmp_path / "out"):
        pass
    assert list(snapshot(tmp_path)) == [tmp_path / "out", tmp_path / "out/old"]


def test_two_writers_of_one_target(tmp_path, llama):
    with atomic_folder(tmp_path / "out") as folder:
        (folder / "mine").touch()
        with pytest.raises(sw.UsageError, match="Another process"):
            sw.convert_checkpoint(llama, tmp_path / "out")
    assert (tmp_path / "out/mine").exists()


def test_a_missing_rank_and_a_truncated_file_are_named(convert, mixtral):
    source = convert(mixtral, to="megatron", tp=2, ep=2)
    os.truncate(source / "release/mp_rank_01_001/model_optim_rng.pt", 9000)
    with pytest.raises(sw.UsageError, match=r"mp_rank_01_001/model_optim_rng.pt is not a whole"):
        convert(source)
    shutil.rmtree(source / "release/mp_rank_00_000")
    with pytest.raises(sw.UsageError, match=r"mp_rank_00_000/model_optim_rng.pt is missing"):
        convert(source)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state[NORM].add_(1e-6), rf"Replicas .* {NORM} in .*mp_rank_01_001"),
        (lambda state: state["output_layer.weight"].neg_(), "Replicas of lm_head.weight"),
        (lambda state: state.update(extra=torch.ones(2)), "unknown tensor extra"),
        (lambda state: state.update({NORM: state[NORM].half()}), f"float16 as {NORM}"),
        (lambda state: state.update({NORM: state[NORM][1:]}), rf"{NORM} in .* has shape \[23\]"),
        (
            lambda state: state.pop(
                "decoder.layers.3.mlp.experts.local_experts.1.linear_fc2.weight"
            ),
            "mp_rank_01_001.* lacks the tensor decoder.layers.3.mlp.experts.local_experts.1",
        ),
    ],
)
def test_a_rank_that_contradicts_the_others_is_named(tmp_path, convert, mixtral, edit, message):
    source = convert(mixtral, to="megatron", tp=2, ep=2, vocab_multiple=4)
    edit_rank_files(source, lambda saved: edit(saved["model"]), "01_001")
    with pytest.raises(sw.UsageError, match=message):
        convert(source, to="hf")
    assert list(tmp_path.iterdir()) == [source]


def test_a_tied_copy_that_disagrees_is_refused(tmp_path, convert):
    files = LegacyNemo(pp=2).files()
    last = files["tp_rank_00_pp_rank_001/model_weights.ckpt"]
    last["model.word_embeddings.weight"] = last["model.word_embeddings.weight"] + 1
    with pytest.raises(sw.UsageError, match=r"Replicas of model.embed_tokens.weight"):
        convert(pack(tmp_path / "model.nemo", files))


class Creates:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_nothing_and_its_calls_are_not_passed_on(tmp_path, convert, llama):
    source, marker = convert(llama, to="megatron"), tmp_path / "marker"
    edit_rank_files(source, lambda saved: vars(saved["args"]).update(hook=[Creates(marker)]))
    report = sw.convert_checkpoint(source, tmp_path / "out")
    assert "arguments that are not plain data: hook" in report.left_behind
    assert not hasattr(rank_files(tmp_path / "out")["mp_rank_00"]["args"], "hook")

    files = LegacyNemo().files()
    files["model_weights.ckpt"]["model.weight"] = Creates(marker)
    with pytest.raises(sw.UsageError, match="mkdir"):
        convert(pack(tmp_path / "pickle.nemo", files))
    files["model_config.yaml"] += f"a: !!python/object/apply:os.mkdir ['{marker}']".encode()
    with pytest.raises(sw.UsageError, match=r"model_config.yaml"):
        convert(pack(tmp_path / "yaml.nemo", files))
    assert not marker.exists()


def test_nothing_can_point_outside(tmp_path, convert, llama):
    for name in ("../escaped", str(tmp_path / "escaped")):
        with pytest.raises(sw.UsageError, match="points outside"):
            convert(pack(tmp_path / "model.nemo", {**LegacyNemo().files(), name: b"x"}))
    with tarfile.open(LegacyNemo().save(tmp_path / "model.nemo"), "a") as tar:
        link = tarfile.TarInfo("vocab.json")
        link.type, link.linkname = tarfile.SYMTYPE, str(llama / "config.json")
        tar.addfile(link)
    with pytest.raises(sw.UsageError, match=r"vocab.json .* is a link"):
        convert(tmp_path / "model.nemo")

    source = shutil.copytree(llama, tmp_path / "hf")
    (source / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(safetensors_in(llama), "../outside.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(sw.UsageError, match="points outside"):
        convert(source)

    index = (source := convert(llama, to="megatron-dist")) / "release/.metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../../other_"))
    with pytest.raises(sw.UsageError, match="points outside"):
        convert(source)


def test_oversized_declarations_are_refused_at_a_stated_limit(tmp_path, convert, llama):
    source = shutil.copytree(llama, tmp_path / "hf")
    edit_json(source / "config.json", num_hidden_layers=10**9)
    with pytest.raises(sw.UsageError, match=r"num_hidden_layers=1000000000.* limit of 10,000"):
        convert(source)
    header = json.dumps(
        {"w": {"dtype": "F32", "shape": [2**40] * 2, "data_offsets": [0, 4]}}
    ).encode()
    for length, message in ((len(header), "the limit is the 4"), (2**40, "limit of 100,000,000")):
        (source / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header + bytes(4))
        with pytest.raises(sw.UsageError, match=message):
            convert(source)

    source = convert(llama, to="megatron")
    edit_rank_files(source, lambda saved: saved["model"].update(w=torch.ones(1).expand(2**40)))
    with pytest.raises(sw.UsageError, match="the limit is the 4"):
        convert(source)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 4}
    saved_model(
        root / "source",
        "mixtral",
        **sizes,
        intermediate_size=2,
        num_local_experts=2,
        num_hidden_layers=1,
    )
    options = {"hf": {"to": "hf"}, "gzip": {"to": "nemo", "archive": "gzip"}}
    options |= {
        to: {"to": to, "tp": 2, "vocab_multiple": 1} for to in ("megatron", "megatron-dist", "nemo")
    }
    for name, chosen in options.items():
        sw.convert_checkpoint(root / "source", root / name, **chosen)
    return root


def check_damaged_copy(outputs, name, data):
    """It is refused, or else it has the same weights. Only safetensors has no checksums."""
    source = outputs / name
    paths = [source] if source.is_file() else sorted(p for p in source.rglob("*") if p.is_file())
    path = data.draw(st.sampled_from(paths))
    whole, random = path.read_bytes(), data.draw(st.randoms(use_true_random=True))
    start, noise = random.randrange(len(whole)), random.randbytes(random.choice([1, 1, 4, 60]))
    overwritten = whole[:start] + noise + whole[start + len(noise) :]
    flipped = whole[:start] + bytes([whole[start] ^ 1 << random.randrange(8)]) + whole[start + 1 :]
    path.write_bytes(random.choice([overwritten, flipped, flipped, whole[:start]]))
    try:
        summarize(model := sources.read(source))
        sw.convert_checkpoint(source, outputs / "out", force=True)
        if model.architecture is None:  # Its model_type was hit, so it passed through as it is.
            assert "not known" in model.notes[0]
            assert_same_bits(safetensors_in(outputs / "out"), safetensors_in(outputs / "source"))
            return
        changed = compare(model, sources.read(outputs / "source")).differences
        assert not changed or path.suffix == ".safetensors" or model.rows != 4
    except sw.UsageError:
        pass
    finally:
        path.write_bytes(whole)


DAMAGED = ["hf", "megatron", "megatron-dist", "nemo", "gzip"]


@pytest.mark.parametrize("name", DAMAGED)
@settings(max_examples=60)
@given(data=st.data())
def test_damaged_copies_of_our_output(outputs, name, data):
    check_damaged_copy(outputs, name, data)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DAMAGED)
@settings(max_examples=2000)
@given(data=st.data())
def test_many_damaged_copies_of_our_output(outputs, name, data):
    check_damaged_copy(outputs, name, data)


def test_a_flipped_bit_in_a_weight_fails_its_checksum(convert, llama):
    source = convert(llama, to="nemo")
    weight = safetensors_in(llama)["model.layers.2.mlp.down_proj.weight"].numpy().tobytes()
    flip_bit(source, source.read_bytes().index(weight) + 5)
    with pytest.raises(sw.UsageError, match=r"layers.2.mlp.linear_fc2.weight .* checksum"):
        convert(source)


@pytest.mark.parametrize("files", [100, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_many_rank_files_need_few_descriptors_and_linear_work(
    tmp_path, convert, monkeypatch, files
):
    def write_source(experts):
        sizes = {
            "hidden_size": 2,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "vocab_size": 4,
        }
        folder = tmp_path / str(experts)
        saved_model(
            folder,
            "mixtral",
            **sizes,
            intermediate_size=2,
            num_local_experts=experts,
            num_hidden_layers=1,
        )
        return folder

    def reads_to_merge(experts):
        source = write_source(experts)
        split, reads, preadv = convert(source, to="megatron", ep=experts), [], os.preadv
        assert len(list(split.glob("release/*"))) == experts
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", lambda *args: reads.append(1) or preadv(*args))
            merged = convert(split, ep=experts // 2)
        assert not differences(merged, source)
        return len(reads)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 32, limits[1]))  # noqa: PTH208
    try:
        assert reads_to_merge(files) < 10.5 * reads_to_merge(files // 10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_tensor(tmp_path):
    tensors = safetensors_in(saved_model(tmp_path / "hf", "qwen2") and tmp_path / "hf")
    tensors["model.embed_tokens.weight"] = torch.zeros(1_500_000, 48)  # 288 MB
    save_file(tensors, tmp_path / "large")
    (tmp_path / "large").replace(tmp_path / "hf/model.safetensors")
    edit_json(tmp_path / "hf/config.json", vocab_size=1_500_000)
    script = """if True:
        import os, re, sys, shardwise as sw
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        os.chdir(sys.argv[1])
        before = peak()
        sw.convert_checkpoint("hf", "nemo", to="nemo")
        sw.convert_checkpoint("nemo", "hf", to="megatron-dist", dtype="bf16", force=True)
        print((peak() - before) * 1024)"""
    growth = int(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    shutil.rmtree(tmp_path)
    assert growth < 100e6
