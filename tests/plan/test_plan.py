import json
import shlex
from unittest import mock

import huggingface_hub
import pytest
from typer.testing import CliRunner

from shardwise import UsageError
from shardwise.cli.main import app
from shardwise.plan.machine import Machine
from shardwise.plan.ranking.layouts import find_layouts, variants
from shardwise.plan.ranking.planner import Planner
from shardwise.plan.ranking.request import DEGREES, Request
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
@pytest.mark.parametrize(("dtype", "rate"), [("fp32", 67e12), ("bf16", 989e12)])
def test_large_models(name, parameters, dtype, rate, tmp_path):
    devices = DEVICES[name]
    flags = f"--devices {devices} --memory 80GB --dtype {dtype} --json"
    result = plan(write_config(tmp_path, name), flags)
    assert result["estimate"] and result["parameters"] == parameters
    seconds = [layout["seconds"]["skewed"] for layout in result["layouts"]]
    assert seconds == sorted(seconds)
    for layout in result["layouts"]:
        memory = layout["memory"]["skewed"]
        assert layout["dp"] * layout["cp"] * layout["tp"] * layout["pp"] == devices
        assert memory["total"] == sum(memory[part] for part in PARTS) <= 72e9
        # What FSDP2 does not shard has a bf16 copy beside it.
        in_fp32 = memory["optimizer"] / 2
        has_copies = dtype == "bf16" and (layout["dp"] == layout["replicas"] or layout["ep"] > 1)
        assert 0 <= memory["weights"] - in_fp32 <= has_copies * in_fp32 / 2
        assert 0.9 < in_fp32 / (4 * parameters * layout["replicas"] / devices) < 1.5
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
    for name in (*DEGREES, "micro_batch", "micro_batches"):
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
    assert ruled_out == {"cp above 1", "tp above 2", "pp above 4"}


@pytest.mark.parametrize(
    ("family", "seq_len", "memory"),
    [("llama", 128, "5MB"), pytest.param("mixtral", 4096, "90MB", marks=pytest.mark.exhaustive)],
)
def test_pruning_loses_no_winner(family, seq_len, memory):
    machine = Machine(devices=4, node_size=2, memory=memory, tflops=0.01)
    request = Request(TrainOptions(batch=16), seq_len, machine, frozenset(["batch"]))
    planner = Planner(tiny_config(family, **SIZES), request)
    layouts, _ = find_layouts(request, planner.one_device(request))
    every = [planner.evaluate(request, v) for each in layouts for v in variants(each, request)]
    fitting = [fit.skewed.seconds for fit in every if fit.peak <= machine.usable_bytes]
    assert 0 < len(fitting) < len(every)
    assert (
        {fit.spec.dims.vp for fit in every} == {fit.spec.dims.replicas for fit in every} == {1, 2}
    )
    assert planner.rank(request, top=1).fits[0].skewed.seconds == min(fitting)


@pytest.mark.parametrize(
    ("name", "devices", "seq_len"),
    [
        ("Llama-3-70B", 64, 2**18),
        pytest.param("Llama-3-8B", 32, 2**20, marks=pytest.mark.exhaustive),
    ],
)
def test_long_rows_fit_by_context_parallelism(name, devices, seq_len, tmp_path):
    flags = f"--devices {devices} --seq-len {seq_len} --batch 8 --top 1 --json"
    (best,) = plan(write_config(tmp_path, name), flags)["layouts"]
    assert best["cp"] > 1 and f"--cp {best['cp']}" in best["command"] and best["traffic"]["cp"]
    assert best["memory"]["skewed"]["total"] <= 72e9


def test_no_weight_is_sharded_over_a_thousand_ranks(tmp_path):
    flags = "--devices 1024 --seq-len 8192 --batch 1024 --top 1 --json"
    (best,) = plan(write_config(tmp_path, "Llama-3-405B"), flags)["layouts"]
    assert best["dp"] * best["cp"] // best["replicas"] <= 256


def test_layouts_are_ranked_under_uneven_routing(tmp_path):
    """With an expert a rank, the busiest has twice its share."""
    flags = "--devices 8 --gpu b200 --tp 1 --pp 1 --cp 1 --micro-batch 1 --recompute --json"
    flags += " --seq-len 4096 --batch 8"
    even, uneven = (
        plan(write_config(tmp_path, "Mixtral-8x7B"), f"{flags} {more}")["layouts"]
        for more in ("--load-spread 0", "")
    )
    assert even[0]["ep"] == 8 and even[0]["skew"] == 1
    assert uneven[0]["ep"] < 8
    assert [each["seconds"]["balanced"] for each in uneven if each["ep"] == 8] == [
        even[0]["seconds"]["skewed"]
    ]


def test_speed_is_also_given_in_tokens_mfu_and_the_whole_run(tmp_path):
    model, flags = (
        write_config(tmp_path, "Llama-3-8B"),
        "--devices 8 --dp 8 --gpu a100 --steps 9000",
    )
    (best,) = plan(model, f"{flags} --seq-len 2048 --json")["layouts"]
    seconds, tokens = best["seconds"]["skewed"], 8 * 2048
    assert best["tokens_per_s"] == pytest.approx(tokens / seconds)
    assert best["run_seconds"] == pytest.approx(9000 * seconds)
    assert sum(best["seconds_by_cause"].values()) == pytest.approx(seconds)
    # PaLM's count, with attention halved for its mask and the embedding left out.
    a_token = 6 * (8_030_261_248 - 128256 * 4096) + 6 * 32 * 4096 * 2048
    assert best["mfu"] == pytest.approx(a_token * tokens / seconds / (8 * 312e12), rel=1e-3)
    words = " ".join(plan(model, f"{flags} --seq-len 2048").split())
    assert f"{best['mfu']:.0%} {9000 * seconds / 60:.3g} minutes" in words


def test_a_flag_overrides_its_gpus_figure(dense):
    def machine(flags):
        return plan(dense, f"--devices 1 --seq-len 8 --json {flags}")["machine"]

    preset, own = machine("--gpu h200"), machine("--gpu h200 --memory 100GB --node-bandwidth 7")
    assert (preset["memory"], preset["peak_tflops"], preset["skew"]) == (141e9, 989, 1)
    assert own == preset | {"memory": 100e9, "usable_memory": 90e9, "node_bandwidth": 7}


def test_stage_layers_for_an_interleaved_pipeline_decide_vp(dense):
    flags = "--devices 2 --pp 2 --stage-layers 1,1,1,1 --seq-len 8 --json"
    (best,) = plan(dense, flags)["layouts"]
    assert best["vp"] == 2 and "--vp 2" in best["command"]


def test_bubble_and_imbalance_follow_the_stages(dense):
    flags = "--devices 2 --pp 2 --seq-len 32 --batch 6 --micro-batch 1 --json --latency 0"
    flags += " --node-bandwidth 1e9 --memory-bandwidth 1e9 --host-time 0"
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
        ("--devices 2 --load-spread -1", "--load-spread -1.0 must be"),
        ("--devices 2 --peak-tflops 0", "--peak-tflops 0.0 must be"),
        ("--devices 4 --cp 3", "No layout of --devices 4 has --cp 3"),
        ("--devices 4 --replicas 3", "--replicas 3 must divide dp"),
        ("--devices 4 --pp 2 --vp 3", "--pp 2 x --vp 3 is more than the model's 4 layers"),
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
