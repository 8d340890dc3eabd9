import json
import shlex
from unittest import mock

import huggingface_hub
import pytest
from typer.testing import CliRunner

from shardwise import UsageError
from shardwise.cli.main import app
from shardwise.plan.machine import Machine
from shardwise.plan.search import Planner, Request, _variants
from shardwise.tensor.comm.transport import Collective
from shardwise.train.job import entry
from shardwise.train.job.inputs.model import StartingModel
from shardwise.train.job.inputs.source import load_settings
from shardwise.train.options import TrainOptions
from shardwise.train.trials.trial import tried_spec
from tests.models import tiny_config
from tests.plan.large_models import DEVICES, write_config

SIZES = {"num_key_value_heads": 2, "num_hidden_layers": 4}
PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    tiny_config("llama", **SIZES).save_pretrained(folder)
    return str(folder)


def invoke(words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def plan(model, flags, status=0):
    result = invoke(["plan", "--model", model, *flags.split()])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        pytest.param("Mixtral-8x7B", 46_702_792_704, marks=pytest.mark.exhaustive),
        pytest.param("Qwen3-30B-A3B", 30_532_122_624, marks=pytest.mark.exhaustive),
        ("Llama-3-405B", 405_853_388_800),
    ],
)
@pytest.mark.parametrize(("dtype", "rate"), [("fp32", 50e12), ("bf16", 400e12)])
def test_large_models(name, parameters, dtype, rate, tmp_path):
    devices = DEVICES[name]
    flags = f"--devices {devices} --memory 80GB --dtype {dtype} --json"
    result = plan(write_config(tmp_path, name), flags)
    assert result["estimate"] and result["parameters"] == parameters
    seconds = [layout["seconds"]["balanced"] for layout in result["layouts"]]
    assert seconds == sorted(seconds)
    for layout in result["layouts"]:
        memory = layout["memory"]["skewed"]
        assert layout["dp"] * layout["tp"] * layout["pp"] == devices
        assert memory["total"] == sum(memory[part] for part in PARTS) <= 72e9
        # What FSDP2 does not shard has a bf16 copy beside it.
        in_fp32 = memory["optimizer"] / 2
        has_copies = dtype == "bf16" and (layout["dp"] == 1 or layout["ep"] > 1)
        assert 0 <= memory["weights"] - in_fp32 <= has_copies * in_fp32 / 2
        assert 0.9 < in_fp32 / (4 * parameters / devices) < 1.5
        assert layout["imbalance"]["balanced"] > 0.999
        # No faster than the six FLOPs that a dense weight costs a token allow.
        flops = 6 * parameters * result["batch"] * result["seq_len"] * (not result["experts"])
        assert layout["seconds"]["balanced"] > 0.99 * flops / (devices * rate)


def test_the_last_line_is_a_train_command_for_the_best_layout(dense, monkeypatch):
    flags = "--devices 4 --tp 2 --seq-len 32 --lr 0.01 --data a.jsonl --data b.jsonl --recompute"
    text, best = plan(dense, flags), plan(dense, f"{flags} --json")["layouts"][0]
    assert "estimate" in text and text.splitlines()[-1] == best["command"]
    runs = []
    monkeypatch.setattr(entry, "train", lambda *options: runs.append(options[:2]) or mock.Mock())
    assert invoke(shlex.split(best["command"])[1:]).exit_code == 0
    ((options, data_options),) = runs
    assert (options.lr, options.data, options.recompute) == (0.01, ("a.jsonl", "b.jsonl"), True)
    dims = tried_spec(
        StartingModel(TrainOptions(model=options.model)).config, options, data_options.seq_len
    ).dims
    for name in ("dp", "tp", "pp", "ep", "micro_batch", "micro_batches"):
        assert getattr(dims, name) == best[name]


@pytest.mark.parametrize("devices", [2, 3, 4])
def test_more_devices_than_a_node_has_are_started_by_torchrun(dense, devices):
    text = plan(dense, f"--devices {devices} --node-size 2 --tp 1 --pp 1 --seq-len 8")
    assert ("torchrun" in text) == (devices > 2)


def test_every_layout_is_listed_or_has_a_reason(dense):
    result = plan(dense, "--devices 8 --seq-len 32 --top 2 --json")
    ranked = [each for each in result["layouts"] + result["rejected"] if "tp" in each]
    assert sorted((each["tp"], each["pp"]) for each in ranked) == [
        (tp, pp) for tp in (1, 2) for pp in (1, 2, 4)
    ]
    ruled_out = {each["degrees"] for each in result["rejected"] if each["cause"] == "shape"}
    assert ruled_out == {"tp above 2", "pp above 4"}


def test_pruning_loses_no_winner(dense):
    machine = Machine(devices=4, memory="5MB", tflops=0.01)
    request = Request(TrainOptions(batch=16), 128, machine, frozenset(["batch"]))
    planner = Planner(StartingModel(TrainOptions(model=dense)).config, request)
    variants = [v for layout in planner._layouts(request)[0] for v in _variants(layout, request)]
    every = [planner.evaluate(request, variant) for variant in variants]
    fitting = [fit.balanced.seconds for fit in every if fit.peak <= machine.usable_bytes]
    assert 0 < len(fitting) < len(every)
    assert planner.rank(request, top=1).fits[0].balanced.seconds == min(fitting)


def test_bubble_and_imbalance_follow_the_stages(dense):
    flags = "--devices 2 --pp 2 --seq-len 32 --batch 6 --micro-batch 1 --json --latency 0"
    flags += " --node-bandwidth 1e9"
    (even,), (uneven,) = (
        plan(dense, f"{flags} --stage-layers {s}")["layouts"] for s in ("2,2", "1,3")
    )
    assert even["bubble"] == pytest.approx(1 / 7, abs=0.03)
    assert 1 < even["imbalance"]["balanced"] < 1.15
    assert 1.5 < uneven["imbalance"]["balanced"] < 1.6
    assert even["traffic"]["pp"] == 6 * 32 * 48 * 2


def test_if_none_fits_each_remedy_does(dense):
    flags = "--devices 2 --seq-len 1024 --memory 2MB --dtype fp32"
    assert "No layout fits" in plan(dense, flags, status=1)
    changes = [each["change"] for each in plan(dense, f"{flags} --json", status=1)["remedies"]]
    assert {change.split()[0] for change in changes} >= {"--memory", "--seq-len"}
    for change in changes:
        plan(dense, f"{flags} {change} --top 1")


def test_quantized_weights_are_counted_and_offered(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 8}
    (config := tiny_config("llama", **sizes)).save_pretrained(tmp_path)
    flags = "--devices 1 --seq-len 16 --batch 1 --lora 2 --memory 100MB --json"
    remedies = plan(str(tmp_path), flags, status=1)["remedies"]
    assert "--quantize nf4" in [each["change"] for each in remedies]
    config.quantization_config = {"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}
    config.save_pretrained(tmp_path)
    (best, *_) = plan(str(tmp_path), flags.replace("100MB", "1GB"))["layouts"]
    mlp, attention = 8 * 3 * 768 * 4096, 8 * 3 * 768 * 768
    expected = mlp * 8.25 / 8 + attention * 2
    assert best["memory"]["balanced"]["weights"] == pytest.approx(expected, rel=0.03)


def test_explain_shows_a_layers_ops_placements_and_collectives(tmp_path):
    tiny_config("mixtral", num_local_experts=4, **SIZES).save_pretrained(tmp_path)
    flags = "--devices 4 --dp 2 --tp 2 --ep 4 --no-sequence-parallel --seq-len 32 --micro-batch 1"
    flags += " --dtype fp32"
    lines = [
        " ".join(line.split()) for line in plan(str(tmp_path), f"{flags} --explain").splitlines()
    ]
    for line in (
        "self_attn.q_proj linear [1,32,48]R [48,48]S0 -> [1,32,48]S2",
        "self_attn.o_proj linear [1,32,48]S2 [48,48]S1 -> [1,32,48]P",
        "layer add * all_reduce of 6.1 kB over tp",
        "mlp.experts dispatch * all_to_all of 8.2 kB over ep x etp",
        "backward linear * all_reduce of 6.1 kB over tp",
    ):
        assert line in lines, "\n".join(lines)


def test_a_config_file_pins_its_options(dense, tmp_path):
    (tmp_path / "run.toml").write_text("pp = 2\nseq_len = 16\n")
    layouts = plan(dense, f"{tmp_path / 'run.toml'} --devices 2 --json")["layouts"]
    assert [layout["pp"] for layout in layouts] == [2]
    assert "run.toml" in layouts[0]["command"]


def test_of_a_hub_name_only_the_configuration_is_fetched(dense, monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, allow_patterns))
        return dense

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert load_settings("some-lab/some-model")["hidden_size"] == 48
    assert asked == [("some-lab/some-model", ["config.json"])]


def test_the_cost_of_a_collective():
    machine = Machine(devices=32, latency=0, node_bandwidth=100, network_bandwidth=10)

    def seconds(kind, ranks, stride):
        return machine.seconds(Collective(kind, 10**9, ("x",), ranks, "", False), stride)

    assert seconds("all_reduce", 4, 1) == pytest.approx(1.5 / 100)
    assert seconds("all_gather", 4, 8) == pytest.approx(0.75 / 10)
    assert seconds("all_gather", 8, 4) == pytest.approx(0.875 / 20)
    assert seconds("send", 2, 16) == pytest.approx(1 / 10)


@pytest.mark.parametrize(
    ("text", "size"), [("80GB", 80e9), ("24 GiB", 24 * 2**30), ("1.5t", 1.5e12), ("512mb", 512e6)]
)
def test_sizes(text, size):
    assert Machine(memory=text).memory_bytes == size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--devices is missing"),
        ("--devices 0", "--devices 0 must be"),
        ("--devices 2 --memory 80", "--memory 80 must be a size"),
        ("--devices 2 --skew nan", "--skew nan must be"),
        ("--devices 2 --top 0", "--top 0 must be"),
        ("--devices 4 --tp 3", "No layout of --devices 4 has --tp 3"),
        ("--devices 32 --dp 1", "with pp above 4, .*; with tp above 2, "),
        ("--devices 4 --ep 2", "this model has none"),
        ("--devices 8 --pp 8", "more than the model's 4 layers"),
    ],
)
def test_bad_input(dense, flags, message):
    with pytest.raises(UsageError, match=message):
        plan(dense, flags)
