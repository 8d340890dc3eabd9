import argparse
import enum
import io
import sys
import types

import pytest
import torch

import shardwise as sw
from tests.checkpoint.by_rank import HEAD_SIZE, HEADS, HIDDEN, LAYERS, WIDTH, LegacyNemo
from tests.checkpoint.common import (
    assert_same_bits,
    assert_same_logits,
    differences,
    edit_rank_files,
    logits_of,
    rank_files,
    safetensors_in,
    saved_model,
    strictly_loaded,
)
from tests.checkpoint.conftest import EVEN

LAYER = "decoder.layers.0."


def set_args(root, **values):
    edit_rank_files(root, lambda saved: vars(saved["args"]).update(values))
    return root


def test_experts_are_numbered_within_each_rank(convert, mixtral):
    hf, split = safetensors_in(mixtral), convert(mixtral, to="megatron", ep=2)
    second = rank_files(split)["mp_rank_00_001"]["model"]
    merged = rank_files(convert(split))["mp_rank_00"]["model"]
    expected = hf["model.layers.0.block_sparse_moe.experts.2.w2.weight"]
    assert torch.equal(second[f"{LAYER}mlp.experts.local_experts.0.linear_fc2.weight"], expected)
    assert torch.equal(merged[f"{LAYER}mlp.experts.local_experts.2.linear_fc2.weight"], expected)


def test_grouped_experts_hold_each_transpose(convert, mixtral):
    hf, grouped = safetensors_in(mixtral), convert(mixtral, to="megatron", experts="grouped")
    weight1 = rank_files(grouped)["mp_rank_00"]["model"][f"{LAYER}mlp.experts.weight1"]
    assert weight1.shape == (24, 4 * 2 * 28)
    gate, up = (hf[f"model.layers.0.block_sparse_moe.experts.1.w{n}.weight"] for n in (1, 3))
    assert torch.equal(weight1.view(4, 24, 56)[1].T, torch.cat([gate, up]))
    assert not differences(grouped, mixtral)


def test_transformer_engine_names_are_written_read_and_kept(convert, mixtral, llama):
    written = convert(mixtral, to="megatron", names="te", experts="te-grouped", tp=2, ep=2)
    again = convert(convert(written, to="megatron-dist"), to="megatron", ep=2)
    state = rank_files(again)["mp_rank_00_001"]["model"]
    names = ("self_attention.linear_qkv.layer_norm_weight", "pre_mlp_layernorm.weight")
    assert {LAYER + name for name in (*names, "mlp.experts.linear_fc1.weight1")} < state.keys()
    assert not differences(again, mixtral)
    dense = rank_files(convert(llama, to="megatron", names="te"))["mp_rank_00"]["model"]
    assert f"{LAYER}mlp.linear_fc1.layer_norm_weight" in dense


def test_the_tied_copy_is_in_the_last_chunk(tmp_path, convert):
    saved_model(tmp_path / "hf", "qwen2", **EVEN)
    hf, ranks = (
        safetensors_in(tmp_path / "hf"),
        rank_files(convert(tmp_path / "hf", to="megatron", pp=2, vp=2)),
    )
    for stage, chunk, layer in [(0, 0, 0), (1, 0, 1), (0, 1, 2), (1, 1, 3)]:
        state = ranks[f"mp_rank_00_00{stage}"][f"model{chunk}"]
        norm = hf[f"model.layers.{layer}.input_layernorm.weight"]
        assert torch.equal(state[f"{LAYER}input_layernorm.weight"], norm)
        assert ("output_layer.weight" in state) == (layer == 3)
    assert torch.equal(state["output_layer.weight"][:101], hf["model.embed_tokens.weight"])


def test_padding_follows_the_degree(tmp_path, convert):
    saved_model(tmp_path / "hf", "llama", **EVEN, vocab_size=10)
    one = convert(tmp_path / "hf", to="megatron", vocab_multiple=4)
    for root, rows in ((one, 12), (two := convert(one, tp=2), 16), (convert(two), 12)):
        ranks = rank_files(root).values()
        table = torch.cat([saved["model"]["output_layer.weight"] for saved in ranks])
        assert {saved["args"].padded_vocab_size for saved in ranks} == {len(table)} == {rows}
        assert not table[10:].any()
    assert_same_bits(safetensors_in(convert(two, to="hf")), safetensors_in(tmp_path / "hf"))


def test_uneven_stages_are_counted_and_kept(convert, llama):
    source = convert(llama, to="megatron", pp=2)
    first, second = sorted(source.glob("release/*/*.pt"))
    early, late = (torch.load(file, weights_only=False) for file in (first, second))
    for key in [key for key in late["model"] if key.startswith(LAYER)]:
        early["model"][key.replace(".0.", ".2.")] = late["model"].pop(key)
    late["model"] = {key.replace(".1.", ".0."): value for key, value in late["model"].items()}
    torch.save(early, first)
    torch.save(late, second)
    set_args(source, decoder_last_pipeline_num_layers=1)
    assert not differences(source, llama)
    kept = rank_files(convert(source, tp=2, pp=2))["mp_rank_01_000"]
    assert "decoder.layers.2.input_layernorm.weight" in kept["model"]
    assert kept["args"].decoder_last_pipeline_num_layers == 1
    assert (
        rank_files(convert(source))["mp_rank_00"]["args"].decoder_last_pipeline_num_layers is None
    )


def test_what_is_not_a_weight_is_reported_and_changes_nothing(tmp_path, convert, llama):
    def add_state(saved):
        saved["optimizer"] = {"state": {0: {"exp_avg": torch.ones(3)}}}
        saved["model"][f"{LAYER}mlp.linear_fc1._extra_state"] = io.BytesIO(b"scales")
        saved["model"][f"{LAYER}mlp.linear_fc2._extra_state"] = torch.ones(7, dtype=torch.uint8)
        del saved["model"]["output_layer._extra_state"]

    source = convert(llama, to="megatron", tp=2)
    edit_rank_files(source, add_state)
    (source / "release/mp_rank_00/distrib_optim.pt").touch()
    report = " ".join(sw.convert_checkpoint(source, tmp_path / "out").left_behind)
    assert all(word in report for word in ("optimizer", "distrib_optim.pt", "_extra_state"))
    assert not differences(tmp_path / "out", llama)


def test_slices_are_saved_without_the_rest_of_their_storage(tmp_path, convert):
    saved_model(tmp_path / "hf", "qwen2", **EVEN, vocab_size=10240)
    whole = convert(tmp_path / "hf", to="megatron")
    sizes = [
        sum(f.stat().st_size for f in root.rglob("*.pt")) for root in (whole, convert(whole, tp=4))
    ]
    assert 1e6 < sizes[0] < sizes[1] < 1.1 * sizes[0]


def test_classes_of_an_absent_module_are_kept_without_importing_it(convert, llama, monkeypatch):
    fork = types.ModuleType("some_fork")
    fork.Backend = enum.Enum("Backend", ["FLASH", "FUSED"], module="some_fork")
    source = convert(llama, to="megatron")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "some_fork", fork)
        set_args(source, backend=fork.Backend.FUSED, tags={"a", b"b"}, unknown=[1.5, (None,)])
    result = convert(convert(source, to="megatron-dist"), to="megatron", tp=2)
    monkeypatch.setitem(sys.modules, "some_fork", fork)
    args = rank_files(result)["mp_rank_01"]["args"]
    assert (args.backend, args.tags, args.unknown) == (
        fork.Backend.FUSED,
        {"a", b"b"},
        [1.5, (None,)],
    )


def test_the_sizes_that_are_split_must_divide(tmp_path, convert):
    saved_model(
        tmp_path / "hf", "llama", num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4
    )
    assert not differences(convert(tmp_path / "hf", to="megatron", tp=2), tmp_path / "hf")
    before = set(tmp_path.iterdir())
    for options, message in [
        ({"tp": 3}, "tp=3 must divide the number of attention heads, 4"),
        ({"tp": 4}, "tp=4 must divide the MLP's width, 22"),
        ({"pp": 2}, "pp=2 must divide the number of layers, 3"),
        ({"vp": 3}, "vp=3 .* pp above 1"),
        ({"ep": 2}, "ep=2 .* has none"),
        ({"tp": 0}, "tp=0 must be a whole number"),
    ]:
        with pytest.raises(sw.UsageError, match=message):
            convert(tmp_path / "hf", to="megatron", **options)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("megatron", {"ep": 3}, "ep=3 must divide the number of experts, 4"),
        ("megatron", {"etp": 2}, "etp=2 must divide tp=1"),
        ("nemo", {"ep": 2}, "ep=2"),
        ("hf", {"tp": 2}, "tp=2"),
        ("hf", {"experts": "grouped"}, "--experts grouped"),
        ("megatron_dist", {}, "Did you mean 'megatron-dist'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(convert, mixtral, to, options, message):
    with pytest.raises(sw.UsageError, match=message):
        convert(mixtral, to=to, **options)


def test_an_unknown_layout_option_is_refused(convert, mixtral):
    with pytest.raises(sw.UsageError, match="moe_mlp_glu_interleave_size=2"):
        convert(set_args(convert(mixtral, to="megatron"), moe_mlp_glu_interleave_size=2))


def test_a_setting_that_only_megatron_has_repartitions_but_does_not_export(convert, mixtral):
    source = set_args(convert(mixtral, to="megatron"), moe_router_score_function="sigmoid")
    assert (
        rank_files(convert(source, tp=2))["mp_rank_01"]["args"].moe_router_score_function
        == "sigmoid"
    )
    for to in ("hf", "nemo"):
        with pytest.raises(sw.UsageError, match="moe_router_score_function='sigmoid'"):
            convert(source, to=to)


def test_changed_arguments_win_over_the_carried_config(convert, llama):
    export = convert(set_args(convert(llama, to="megatron"), rotary_base=777), to="hf")
    config = strictly_loaded(export).config
    assert (config.rope_parameters["rope_theta"], config.initializer_range) == (777, 0.1)


@pytest.mark.parametrize(("base", "theta"), [(None, 777), (10000, 777), (777, 10000), (777, 777)])
def test_a_forks_name_for_the_rotary_base(convert, llama, base, theta):
    source = set_args(convert(llama, to="megatron"), rotary_base=base, rope_theta=theta)
    for start in (source, convert(source, to="megatron", tp=2)):
        assert strictly_loaded(convert(start, to="hf")).config.rope_parameters["rope_theta"] == 777


def test_two_rotary_bases_cannot_be_exported(convert, llama):
    source = set_args(convert(llama, to="megatron"), rotary_base=777, rope_theta=888)
    for start in (source, convert(source, to="megatron", tp=2)):
        with pytest.raises(sw.UsageError, match="rotary_base=777, rope_theta=888"):
            convert(start, to="hf")


@pytest.mark.parametrize("version", [0, 1.0, 3.0])
def test_models_from_before_megatron_core(tmp_path, convert, version):
    model = LegacyNemo(tp=2, pp=2, megatron_legacy=version == 0, bias=True)
    args = argparse.Namespace(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        ffn_hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_query_groups=1,
        max_position_embeddings=16,
        swiglu=True,
        normalization="RMSNorm",
        pipeline_model_parallel_size=2,
        use_rotary_position_embeddings=True,
        add_position_embedding=False,
        **{"model_parallel_size" if version < 3 else "tensor_model_parallel_size": 2},
    )
    for rank, stage in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        layers, nested = {}, {"language_model": {}}
        for key, tensor in model.state(rank, stage).items():
            if version == 1 and "query_key_value" in key:
                tensor = (
                    tensor.view(-1, 3, HEAD_SIZE, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)
                )
            if (name := key.partition(".encoder.")[2]) and version == 3:
                layers[name.replace("layernorm", "norm")] = tensor
            elif name:
                layers[name.replace("self_attention", "attention")] = tensor
        nested["language_model"]["encoder" if version == 3 else "transformer"] = layers
        table = {"weight": model.embedding[rank]}
        if stage:
            nested["word_embeddings_for_head"] = table
        else:
            nested["language_model"]["embedding"] = {"word_embeddings": table}
        saved = {"args": args, "model": nested} | (
            {"checkpoint_version": version} if version else {}
        )
        file = tmp_path / f"old/iter_0000300/mp_rank_0{rank}_00{stage}/model_optim_rng.pt"
        file.parent.mkdir(parents=True)
        torch.save(saved, file, _use_new_zipfile_serialization=version == 3)
    (tmp_path / "old/latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf300\r\n")
    export = convert(convert(tmp_path / "old"), to="hf")
    assert_same_logits(logits_of(strictly_loaded(export)), model.logits())


def test_rows_that_the_padding_rule_does_not_explain_are_kept(convert, llama):
    source = set_args(convert(llama, to="megatron"), vocab_size=96, make_vocab_size_divisible_by=8)
    head = [
        saved["model"]["output_layer.weight"]
        for saved in rank_files(convert(source, tp=2)).values()
    ]
    assert torch.equal(torch.cat(head)[:101], safetensors_in(llama)["lm_head.weight"])
