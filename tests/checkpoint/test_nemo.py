import json
import tarfile

import pytest
import torch
import torch.distributed.checkpoint
import yaml

import shardwise as sw
from shardwise.checkpoint.containers import distributed
from shardwise.checkpoint.engine.files import Listing
from tests.checkpoint.by_rank import HIDDEN, WIDTH, LegacyNemo
from tests.checkpoint.common import (
    assert_same_bits,
    assert_same_logits,
    differences,
    logits_of,
    members,
    nemo_weights,
    pack,
    strictly_loaded,
)

GLUS = [prefix + name for prefix in ("fast-", "") for name in ("swiglu", "geglu", "reglu")]
GPT2 = {
    "activation": "gelu",
    "bias": True,
    "normalization": "layernorm",
    "position_embedding_type": "learned_absolute",
}
HALF_ROTARY = {"normalization": "layernorm1p", "rotary_percentage": 0.5}
MLP = "model.language_model.encoder.layers.0.mlp."


def config_of(archive):
    return yaml.safe_load(members(archive)["model_config.yaml"])


@pytest.mark.parametrize(
    ("settings", "model_class"),
    [
        *(({"activation": name, "bias": "ge" in name}, "LlamaForCausalLM") for name in GLUS),
        ({"megatron_legacy": True, "bias": True}, "LlamaForCausalLM"),
        ({"rotary_percentage": 0.5}, "Phi3ForCausalLM"),
        (HALF_ROTARY, "StableLmForCausalLM"),
        ({**HALF_ROTARY, "activation": "squared-relu"}, "NemotronForCausalLM"),
        (GPT2, "GPT2LMHeadModel"),
        ({**GPT2, "bias_activation_fusion": False}, "GPT2LMHeadModel"),
    ],
)
def test_an_export_gives_the_logits_of_the_ranks(tmp_path, convert, settings, model_class):
    model = LegacyNemo(tp=4, pp=2, **settings)
    source = model.save(tmp_path / "model.nemo")
    exported = strictly_loaded(export := convert(source, to="hf"))
    assert type(exported).__name__ == model_class
    assert_same_logits(logits_of(exported), model.logits())
    assert not differences(source, export)

    back = nemo_weights(convert(convert(source, tp=2, pp=4), tp=4, pp=2))
    for name, state in nemo_weights(source).items():
        assert_same_bits(back[name], state)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({**GPT2, "activation": "geglu"}, "activation='geglu'"),
        ({**HALF_ROTARY, "bias": True}, "rotary_percentage=0.5"),
        ({"normalize_attention_scores": False}, "normalize_attention_scores=False"),
    ],
)
def test_a_model_with_no_class_repartitions_and_names_what_blocks_it(
    tmp_path, convert, command, settings, named
):
    source = LegacyNemo(**settings).save(tmp_path / "model.nemo")
    assert not differences(convert(source, tp=2, pp=2), source)
    with pytest.raises(sw.UsageError, match=named):
        convert(source, to="hf")
    status, printed = command("inspect", source)
    assert status == 0 and named in printed


@pytest.mark.parametrize("mcore", [False, True])
@pytest.mark.parametrize("activation", GLUS)
def test_the_fused_rule_for_weights_and_biases(tmp_path, convert, activation, mcore):
    files, rows = LegacyNemo(activation=activation, bias=True).files(), torch.arange(2.0 * WIDTH)
    fused = activation.startswith("fast-")
    numbered = (
        {"dense_h_to_4h": rows}
        if fused
        else {"dense_h_to_4h": rows[:WIDTH], "dense_h_to_4h_2": rows[WIDTH:]}
    )
    for name, values in numbered.items():
        files["model_weights.ckpt"][f"{MLP}{name}.bias"] = values
        files["model_weights.ckpt"][f"{MLP}{name}.weight"] = values[:, None].repeat(1, HIDDEN)
    result = convert(pack(tmp_path / "model.nemo", files), tp=2, names="te" if mcore else None)

    gate, up = [*range(10)], [*range(20, 30)]
    expected = {f"{MLP}dense_h_to_4h": gate, f"{MLP}dense_h_to_4h_2": up}
    if fused or mcore:
        expected = {
            "model.decoder.layers.0.mlp.linear_fc1" if mcore else f"{MLP}dense_h_to_4h": gate + up
        }
    first = nemo_weights(result)["mp_rank_00/model_weights.ckpt"]
    for name, values in expected.items():
        assert first[f"{name}.bias"].tolist() == first[f"{name}.weight"][:, 0].tolist() == values
    assert config_of(result).get("mcore_gpt", False) == mcore
    assert not differences(result, tmp_path / "model.nemo")


@pytest.mark.parametrize("written", ["plain", "gzip", "folder"])
def test_plain_gzip_and_extracted_archives(tmp_path, convert, written):
    model = LegacyNemo(tp=2)
    plain, packed = model.save(tmp_path / "plain.nemo"), model.save(tmp_path / "old.nemo", "w:gz")
    with tarfile.open(plain) as tar:
        tar.extractall(tmp_path / "extracted", filter="data")
    for source in (packed, tmp_path / "extracted"):
        result = convert(source, archive=written)
        assert not differences(result, plain)
    if written != "folder":
        tarfile.open(result, "r:gz" if written == "gzip" else "r:").close()
    assert (result / "model_config.yaml").is_file() == (written == "folder")


def test_settings_and_tokenizer_files_are_carried(tmp_path, convert):
    member = "0123456789abcdef0123456789abcdef_my_vocab"
    tokenizer = {"library": "megatron", "vocab_file": f"nemo:{member}"}
    files = LegacyNemo(tokenizer=tokenizer, micro_batch_size=2, global_batch_size=6).files()
    files["model_config.yaml"] += b"layernorm_epsilon: 1e-6\nquoted: '1e-6'\n"
    files |= {member: json.dumps({f"t{n}": n for n in range(46)}).encode(), "notes.txt": b"hello"}
    source = pack(tmp_path / "model.nemo", files)

    result = convert(source, tp=2)
    assert {k: v for k, v in members(result).items() if "model_" not in k} == {
        member: files[member],
        "notes.txt": b"hello",
    }
    changed = {"tensor_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": None}
    changed |= {"global_batch_size": 4, "layernorm_epsilon": 1e-6}
    assert config_of(result) == {**config_of(source), **changed}
    assert b"quoted: '1e-6'" in members(result)["model_config.yaml"]

    export = convert(source, to="hf")
    assert json.loads((export / "config.json").read_text())["vocab_size"] == 46
    assert config_of(convert(export, to="nemo"))["an_unknown_setting"] == {"of": ["some", "fork"]}


def test_padding_of_an_unknown_vocabulary_comes_off_again(tmp_path, convert):
    source = LegacyNemo(make_vocab_size_divisible_by=16).save(tmp_path / "model.nemo")
    padded = convert(source, tp=2)
    assert config_of(padded)["override_vocab_size"] == 64
    assert not differences(source, padded)
    name = "model_weights.ckpt"
    assert_same_bits(nemo_weights(convert(padded))[name], nemo_weights(source)[name])


def write_zarr(folder, tensors):
    for key, tensor in tensors.items():
        (folder / key).mkdir(parents=True)
        halves = tensor.chunk(2)
        header = {"shape": tensor.shape, "chunks": halves[0].shape, "dtype": "bfloat16"}
        (folder / key / ".zarray").write_text(
            json.dumps({**header, "compressor": None, "order": "C"})
        )
        for n, half in enumerate(halves):
            chunk = folder / key / (f"{n}" + ".0" * (tensor.ndim - 1))
            chunk.write_bytes(half.contiguous().view(torch.uint8).numpy().tobytes())
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_distributed_weights_inside_an_archive(tmp_path, convert, llama, backend):
    source = convert(llama, dtype="bf16")
    stored = distributed.read(Listing.of(convert(source, to="megatron-dist") / "release")).tensors
    tensors = {f"model.{key}": tensor.load(tensor.box) for key, tensor in stored.items()}
    tensors["optimizer.state.exp_avg.model.output_layer.weight"] = torch.zeros(2, 2).bfloat16()
    folder = tmp_path / "inside" / "model_weights"
    if backend == "zarr":
        write_zarr(folder, tensors)
    else:
        torch.distributed.checkpoint.save(tensors, checkpoint_id=folder, no_dist=True)
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    config = members(convert(source, to="nemo"))["model_config.yaml"]
    (folder.parent / "model_config.yaml").write_bytes(config)
    with tarfile.open(tmp_path / "model.nemo", "w") as tar:
        tar.add(folder.parent, ".")

    report = sw.convert_checkpoint(tmp_path / "model.nemo", tmp_path / "out.nemo", tp=2)
    assert "training state: optimizer" in report.left_behind
    assert not differences(tmp_path / "out.nemo", source)


def script_flags(source, target, tp=2, pp=1):
    return [
        *("reshard", f"--model_file={source}", "--target_file", target),
        *("--target_tensor_model_parallel_size", tp, "--target_pipeline_model_parallel_size", pp),
    ]


def test_the_flags_of_nemos_script(tmp_path, command):
    source, target = LegacyNemo(tp=4, pp=2).save(tmp_path / "a.nemo"), tmp_path / "b.nemo"
    (tmp_path / "spm").write_bytes(b"pieces")
    status, printed = command(
        *script_flags(source, target),
        *("--tensor_model_parallel_size", -1, "--pipeline_model_parallel_size=-1"),
        *("--model_class", "nemo.collections.nlp.models.megatron_gpt_model.MegatronGPTModel"),
        *("--target_pipeline_model_parallel_split_rank=0", "--num_gpu_per_node", 8),
        *("--precision", "bf16", "--tokenizer_model_path", tmp_path / "spm"),
    )
    assert status == 0, printed
    state, config = nemo_weights(target)["mp_rank_01/model_weights.ckpt"], config_of(target)
    assert (state[f"{MLP}dense_h_to_4h.weight"].dtype, config["precision"]) == (
        torch.bfloat16,
        "bf16",
    )
    assert members(target)[config["tokenizer"]["model"].removeprefix("nemo:")] == b"pieces"


def test_flags_say_what_the_configuration_does_not(tmp_path, command):
    model = LegacyNemo(tp=4, megatron_legacy=True)
    truth = model.save(tmp_path / "truth.nemo")
    del model.config["megatron_legacy"], model.config["tensor_model_parallel_size"]
    status, printed = command(
        *script_flags(model.save(tmp_path / "a.nemo"), tmp_path / "b.nemo"),
        *("--tensor_model_parallel_size=4", "--pipeline_model_parallel_size=1"),
        *("--megatron_legacy", "--tp_conversion_only"),
    )
    assert status == 0, printed
    assert not differences(tmp_path / "b.nemo", truth)


@pytest.mark.parametrize(
    "flag",
    ["--ckpt_name=last.ckpt", "--precision=8", "--model_class=T5Model", "--tp_conversion_only"],
)
def test_flags_that_cannot_be_met_are_refused(tmp_path, command, flag):
    status, printed = command(*script_flags(tmp_path / "a.nemo", tmp_path / "b.nemo", pp=2), flag)
    assert status == 2 and flag.partition("=")[0] in printed


@pytest.mark.parametrize(("fused", "activation"), [(True, "gelu_pytorch_tanh"), (False, "gelu")])
def test_mcores_fused_geglu_is_the_approximation_even_without_biases(
    tmp_path, convert, fused, activation
):
    source = convert(LegacyNemo(activation="geglu").save(tmp_path / "model.nemo"), names="te")
    export = convert(source, to="hf", nemo_config={"bias_activation_fusion": fused})
    assert json.loads((export / "config.json").read_text())["hidden_act"] == activation
    (export / "shardwise.json").unlink()
    assert config_of(convert(export, to="nemo"))["bias_activation_fusion"] == fused


def test_a_setting_from_the_command_line_is_read_as_in_the_file(tmp_path, command):
    source, target = LegacyNemo(megatron_legacy=False).save(tmp_path / "a"), tmp_path / "b"
    for mistake in ("tokenizer.type=x", "day=2020-13-45", "megatron_legacy"):
        status, printed = command("reshard", source, target, "--nemo-config", mistake)
        assert status == 2 and mistake in printed
    flags = ("--nemo-config=megatron_legcy=true", "--nemo-config=layernorm_epsilon=1e-6")
    assert "Did you mean 'megatron_legacy'" in command("reshard", source, target, *flags)[1]
    assert config_of(target)["layernorm_epsilon"] == 1e-6
