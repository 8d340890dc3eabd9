import json

import pytest

from shardwise import console
from tests.checkpoint.common import edit_rank_files

FC1 = "decoder.layers.1.mlp.linear_fc1.weight"


def test_reshard_keeps_the_format_and_resets_the_degrees(tmp_path, command, mixtral):
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ("--to", "megatron", "--tp", 2, "--pp", 2, "--vp", 2, "--ep", 2, "--etp", 1)
    assert (
        command("reshard", mixtral, first, *flags)[0] == command("reshard", first, second)[0] == 0
    )
    status, printed = command("inspect", first, "--verify")
    assert status == 0
    for fact in ("megatron", "tp=2 pp=2 vp=2 ep=2 etp=1", "4 layers", "MixtralForCausalLM"):
        assert fact in printed
    summary = json.loads(command("inspect", second, "--json")[1])
    assert (summary["format"], set(summary["degrees"].values())) == ("megatron", {1})
    layer = 2 * 24 + 2 * 80 * 24 + 2 * 20 * 24 + 4 * (24 + 3 * 28 * 24)
    assert summary["parameters"] == 4 * layer + 2 * 101 * 24 + 24


def test_diff_names_what_differs(convert, command, llama):
    other = convert(llama, to="megatron", tp=2, pp=2)
    assert command("diff", llama, other) == (0, "All 67 tensors are identical.\n")
    edit_rank_files(other, lambda saved: saved["model"][FC1][-1, :3].add_(0.25), "01_001")
    assert command("diff", llama, other) == (
        1,
        "model.layers.3.mlp.up_proj.weight: 3 of 672 elements differ, by up to 0.25\n"
        "1 of 67 tensors differ.\n",
    )
    assert command("diff", llama, other, "--tolerance", 0.3)[0] == 0
    edit_rank_files(other, lambda saved: saved["model"][FC1][0, 0].fill_(float("nan")), "01_001")
    assert command("diff", llama, other, "--tolerance", 0.3)[0] == 1


def test_diff_names_dtypes_and_absent_tensors(convert, command, llama, mixtral):
    cast = convert(llama, dtype="bf16")
    status, printed = command("diff", convert(cast, dtype="fp32"), cast)
    assert status == 1 and "lm_head.weight: dtype float32 in A, bfloat16 in B\n" in printed
    status, printed = command("diff", llama, mixtral)
    assert status == 1 and "model.layers.0.mlp.gate.weight: only in B" in printed


@pytest.mark.parametrize("name", ["inspect", "diff", "reshard"])
def test_a_path_that_is_no_checkpoint_exits_with_2(tmp_path, command, name):
    (tmp_path / "text").write_text("no weights")
    (tmp_path / "empty").mkdir()
    for source in ("text", "empty", "absent"):
        second = [] if name == "inspect" else [tmp_path / "other"]
        status, printed = command(name, tmp_path / source, *second)
        assert status == 2 and printed.startswith(f"error: {tmp_path / source} ")


def test_a_long_run_shows_progress_in_a_log(tmp_path, command, llama, monkeypatch):
    monkeypatch.setattr(console, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(console, "_NEXT_LINE_SECONDS", 0)
    assert "Writing: 100% of" in command("reshard", llama, tmp_path / "out")[1]


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, command, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("inspect", "~no-such-user")[0] == 2
    assert command("reshard", llama, "~no-such-user")[0] == 0
    assert command("diff", llama, "~no-such-user")[0] == 0
