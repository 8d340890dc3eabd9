import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint import (
    Adapter,
    DamagedCheckpoint,
    Piece,
    base_checksums,
    open_model,
    open_training,
    write_manifest,
    write_rank,
)
from shardwise.checkpoint.native.training import _digest
from shardwise.layout import Layout, Part
from tests.checkpoint.common import (
    assert_same_bits,
    assert_same_logits,
    flip_bit,
    logits_of,
    safetensors_in,
    saved_model,
    strictly_loaded,
)
from tests.models import FAMILY_NAMES, tiny_model

FROZEN = Path(__file__).parent / "training_v1"


def local(tensor, part):
    for dim, spans in enumerate(part.spans):
        tensor = tensor.index_select(dim, torch.tensor([i for s in spans for i in s], dtype=int))
    return tensor


def layout_of(shape, ranks, dim):
    """Two uneven segments, so that a rank holds several boxes, or none."""
    if not shape:
        return Layout.replicated(shape, sw.Mesh(x=ranks))
    size = shape[dim]
    segments = [sw.Segment(size // 3), sw.Segment(size - size // 3)]
    return Layout(shape, sw.Mesh(x=ranks), [sw.Shard(dim, segments=segments)])


def save(folder, tensors, ranks=3, state=None, adapter=None):
    layouts = {name: layout_of(tensor.shape, ranks, 0) for name, tensor in tensors.items()}
    records = []
    for rank in range(ranks):
        parts = {k: v.part(rank) for k, v in layouts.items() if v.is_first_copy(rank)}
        pieces = [Piece(name, part, local(tensors[name], part)) for name, part in parts.items()]
        records.append(pickle.loads(pickle.dumps(write_rank(folder, rank, pieces))))
    write_manifest(folder, records, state=state or {}, adapter=adapter)
    return folder


def whole(stored, dtype=None):
    tensors = {k: torch.empty(v, dtype=dtype or stored.dtypes[k]) for k, v in stored.shapes.items()}
    for name, out in tensors.items():
        stored.read_part(name, Part.whole(out.shape), out)
    return tensors


def sample():
    return {
        "weight": torch.arange(35.0).reshape(7, 5),
        "optimizer/exp_avg/weight": torch.arange(35.0).reshape(7, 5).neg().bfloat16(),
        "optimizer/step/weight": torch.tensor(5),
        "few": torch.tensor([1.5, 2.5]).half(),
        "none": torch.empty(0, 4),
    }


def test_any_layout_reads_what_another_wrote(tmp_path):
    stored = open_training(save(tmp_path, sample(), state={"step": 5, "loss": 0.1}))
    stored.verify()
    assert stored.state == {"step": 5, "loss": 0.1}
    for name, tensor in sample().items():
        for rank in range(4):
            part = layout_of(tensor.shape, 4, -1).part(rank)
            out = torch.nn.Parameter(torch.full(part.local_shape, torch.nan, dtype=torch.float64))
            stored.read_part(name, part, out)
            assert torch.equal(out, local(tensor, part).double())
            out.untyped_storage().resize_(0)  # FSDP frees parameters so.


def test_rank_files_are_plain_safetensors(tmp_path):
    first = load_file(save(tmp_path, sample()) / "rank-00000.safetensors")
    assert torch.equal(first["weight"], sample()["weight"][[0, 2, 3]])


def test_version_1_stays_readable():
    stored = open_training(FROZEN)
    stored.verify()
    assert stored.state == {"step": 5}
    assert_same_bits(whole(stored), sample())


def test_a_later_version_is_refused_but_not_called_damaged(tmp_path):
    path = save(tmp_path, sample()) / "manifest.json"
    manifest = {k: v for k, v in json.loads(path.read_text()).items() if k != "sha256"}
    manifest["version"] = 2
    path.write_text(json.dumps({**manifest, "sha256": _digest(manifest)}))
    with pytest.raises(sw.UsageError, match=r"version 2 .* Upgrade") as caught:
        open_training(tmp_path)
    assert not isinstance(caught.value, DamagedCheckpoint)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([range(2), range(3, 5)], r"Nothing stored holds w\[2:3\]"),
        ([range(3), range(2, 5)], "twice"),
    ],
)
def test_boxes_must_cover_a_tensor_exactly_once(tmp_path, spans, message):
    records = [
        write_rank(tmp_path, rank, [Piece("w", Part.of([5], [[span]]), torch.ones(len(span)))])
        for rank, span in enumerate(spans)
    ]
    with pytest.raises(sw.UsageError, match=message):
        write_manifest(tmp_path, records, state={})
    assert not (tmp_path / "manifest.json").exists()


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_is_noticed_by_some_rank(tmp_path_factory, data):
    folder = shutil.copytree(FROZEN, tmp_path_factory.mktemp("damaged") / "step-00000005")
    path = data.draw(st.sampled_from(sorted(p for p in folder.rglob("*") if p.is_file())))
    position = data.draw(st.integers(0, path.stat().st_size - 1))
    match data.draw(st.sampled_from(["flip", "flip", "flip", "cut", "remove"])):
        case "flip":
            flip_bit(path, position)
        case "cut":
            path.write_bytes(path.read_bytes()[:position])
        case "remove":
            path.unlink()
    with pytest.raises(DamagedCheckpoint, match=path.name):
        for rank in range(3):
            open_training(folder).verify(rank, 3)


def run_folder(tmp_path, source, tensors, step=5, **options):
    folder = tmp_path / "run" / "checkpoints" / f"step-{step:08d}"
    open_model(source).write_assets(folder / "assets")
    return save(folder, tensors, **options)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_an_export_has_the_names_and_the_function_of_its_source(tmp_path, family, original_names):
    model = tiny_model(family).eval()
    model.save_pretrained(tmp_path / "source", save_original_format=original_names)
    parameters = {name: tensor.detach() for name, tensor in model.named_parameters()}
    assert_same_bits(whole(open_model(tmp_path / "source")), parameters)

    moments = {f"optimizer/exp_avg/{name}": tensor for name, tensor in parameters.items()}
    run_folder(tmp_path, tmp_path / "source", {k: v * 0 for k, v in parameters.items()}, step=4)
    run_folder(tmp_path, tmp_path / "source", parameters | moments)
    export = tmp_path / "run" / "model"
    report = sw.convert_checkpoint(tmp_path / "run", export, to="hf")
    assert report.left_behind == ("training state: optimizer/exp_avg",)
    assert_same_bits(safetensors_in(export), safetensors_in(tmp_path / "source"))
    assert {p.name for p in export.iterdir()} == {p.name for p in (tmp_path / "source").iterdir()}
    assert_same_logits(logits_of(strictly_loaded(export)), logits_of(model))


def test_a_conversion_checks_checksums(tmp_path):
    model = saved_model(tmp_path / "source", "llama")
    folder = run_folder(tmp_path, tmp_path / "source", dict(model.named_parameters()))
    flip_bit(folder / "rank-00001.safetensors", -1)
    with pytest.raises(DamagedCheckpoint, match=r"lm_head.weight in .*rank-00001.* checksum"):
        sw.convert_checkpoint(folder, tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()


def lora_run(tmp_path, *, stores_base=False):
    model = saved_model(tmp_path / "base", "mixtral")
    weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
    tensors, factors, updates = dict(weights) if stores_base else {}, {}, {}
    for name in (
        "model.layers.0.self_attn.k_proj.weight",
        "model.layers.1.mlp.experts.gate_up_proj",
    ):
        *experts, rows, columns = weights[name].shape
        a, b = torch.randn(*experts, 3, columns), torch.randn(*experts, rows, 3) * 1e-3
        factors[name], updates[name] = (f"{name}.a", f"{name}.b"), 0.5 * b @ a
        tensors |= {f"{name}.a": a, f"{name}.b": b}
    adapter = Adapter(None if stores_base else str(tmp_path / "base"), 0.5, factors)
    folder = run_folder(tmp_path, tmp_path / "base", tensors, adapter=adapter)
    return folder, {k: v + updates.get(k, 0) for k, v in weights.items()}, updates


@pytest.mark.parametrize("stores_base", [False, True])
def test_lora_is_merged_and_its_rounding_is_reported(tmp_path, stores_base):
    folder, merged, updates = lora_run(tmp_path, stores_base=stores_base)
    torch.testing.assert_close(whole(open_model(folder)), merged, rtol=0, atol=1e-7)
    report = sw.convert_checkpoint(folder, tmp_path / "out", to="hf", dtype="bf16")
    exported = whole(open_model(tmp_path / "out"), torch.float32)
    error = torch.cat([(exported[name] - merged[name]).flatten() for name in updates]).norm()
    update = torch.cat([tensor.flatten() for tensor in updates.values()]).norm()
    assert report.update_rounding == pytest.approx(float(error / update), rel=1e-3)
    assert report.update_rounding > 0.01


def test_a_changed_base_is_noticed_and_a_moved_one_can_be_named(tmp_path):
    folder, _, _ = lora_run(tmp_path)
    shutil.copytree(tmp_path / "base", tmp_path / "moved")
    flip_bit(tmp_path / "base" / "model.safetensors", -7)
    with pytest.raises(sw.UsageError, match=r"model.norm.weight in .* is not what .* trained on"):
        sw.convert_checkpoint(folder, tmp_path / "out", to="hf")
    recorded = open_training(folder).adapter["base_crc32"]
    assert base_checksums(tmp_path / "base") != recorded
    shares = [base_checksums(tmp_path / "moved", rank, 2) for rank in range(2)]
    assert shares[0] | shares[1] == recorded and not shares[0].keys() & shares[1].keys()
    sw.convert_checkpoint(folder, tmp_path / "out", to="hf", base=tmp_path / "moved")
