"""Where a model comes from, and what is refused before its weights are fetched."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from shardwise import UsageError
from shardwise.checkpoint import open_training
from shardwise.data import DataOptions, load_tokenizer, prepare
from tests.tokenizer import TEMPLATES, merging_tokenizer
from tests.train.common import DEFAULTS, DENSE, assert_same_trajectory


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a folder's files in an offline cache of the Hub, and returns their place."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def cached(name, folder, *, weights=True):
        root, commit = tmp_path / "hub" / "--".join(["models", *name.split("/")]), "a" * 40
        ignore = None if weights else shutil.ignore_patterns("*.safetensors")
        snapshot = shutil.copytree(folder, root / "snapshots" / commit, ignore=ignore)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(commit)
        return snapshot

    return cached


def test_a_name_whose_weights_are_not_cached_never_means_fresh_ones(shop, hub):
    snapshot = hub("org/tiny", shop.model(DENSE), weights=False)
    for model in ("org/tiny", str(snapshot)):
        with pytest.raises(UsageError, match=r"weights of .* are missing.*config\.json for fresh"):
            shop.train(model)
    assert (shop.train(str(snapshot / "config.json"), steps=1) / "model").exists()


def test_a_name_of_one_word(shop, hub):
    hub("tiny", shop.model(DENSE))
    assert_same_trajectory(shop.train("tiny", steps=2), shop.baseline(shop.model(DENSE), steps=2))


@pytest.mark.parametrize(
    "name",
    [
        *("tf_model.h5", "MODEL.SAFETENSORS", "model.safetensors.part", "onnx/model.onnx"),
        *("weights/v1/model.safetensors", "model.safetensors_bak", "model.sft"),
        *("checkpoint-500/model.safetensors", ".cache/huggingface/download/a.incomplete"),
    ],
)
def test_a_folder_with_anything_like_weights_never_means_fresh_ones(shop, tmp_path, name):
    shutil.copy(Path(shop.model(DENSE), "config.json"), tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(UsageError, match=f"are missing. It has {name}"):
        shop.train(str(tmp_path))


def test_a_run_inside_a_folder_of_a_config_alone_is_not_its_weights(shop, tmp_path):
    shutil.copy(Path(shop.model(DENSE), "config.json"), tmp_path)
    for _ in range(2):
        assert (shop.train(str(tmp_path), tmp_path / "run", steps=1) / "model").exists()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantized with gptq"),
        ({"vocab_size": 200}, {}, "vocab_size is 200"),
        ({}, {"device": "cuda", "dp": 64}, "needs 64 GPUs"),
        ({}, {"text_column": "body"}, "no column 'body'"),
        ({}, {"out": Path(__file__, "run")}, "not a folder"),
    ],
)
def test_refusals_come_before_the_download(shop, hub, monkeypatch, config, options, message):
    file, download = (
        hub("org/tiny", shop.model(DENSE)) / "config.json",
        huggingface_hub.snapshot_download,
    )
    file.write_text(json.dumps(json.loads(file.read_text()) | config))

    def without_weights(name, allow_patterns, **more):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return download(name, allow_patterns=allow_patterns, **more)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", without_weights)
    with pytest.raises(UsageError, match=message):
        shop.train("org/tiny", **options)


def test_a_tokenizer_that_is_repaired_by_its_name_is_trained_with_and_exported(shop, hub):
    """Its class would rebuild it with other pre-tokenization. transformers knows that by name."""
    name = "deepseek-ai/deepseek-coder-tiny"
    snapshot = hub(name, shop.model("llama", vocab_size=300))
    merging_tokenizer(TEMPLATES["chatml"], metaspace=True).save_pretrained(snapshot)
    settings = json.loads((snapshot / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}
    (snapshot / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "ab yes"
    expected = AutoTokenizer.from_pretrained(name).encode(text)
    assert AutoTokenizer.from_pretrained(snapshot).encode(text) != expected

    out = shop.train(name, steps=1, lora=2)
    shown = prepare(shop.data, load_tokenizer(name), DataOptions(seq_len=DEFAULTS["seq_len"]))
    assert open_training(out).state["settings"]["data"] == shown.fingerprint
    for place in (out, out / "model", out / "adapter"):
        assert load_tokenizer(place).encode(text) == expected
