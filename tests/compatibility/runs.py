"""Runs that a release stored. `python -m tests.compatibility.runs FOLDER` makes them.

Each is stopped halfway, beside the metrics and the export that it went on to. The models are
random and the data is generated.
"""

import json
import shutil
import sys
import zlib
from pathlib import Path

from safetensors.torch import load_file

from shardwise.data import byte_tokenizer
from tests.models import FAMILY_NAMES, tiny_config, tiny_model
from tests.train.common import Workshop

SIZES = {"vocab_size": 263, "hidden_size": 12, "intermediate_size": 6}
OPTIONS = {"steps": 6, "date": "2026-01-01", "keep": 1}
RUNS = {
    "full": ("mixtral", {"ep": 2}),
    "lora": ("granitemoe", {"lora": 2, "lr": 2e-2, "tp": 2}),
    "fresh": ("qwen3_moe.json", {"pp": 2}),
    "fresh_lora": ("phi3.json", {"lora": 2, "lr": 2e-2, "lora_targets": ("attention,down_proj",)}),
}


def first_weights(shop, family, **options):
    """The settings and each tensor's checksum after a step that changes no weight."""
    config = shop.new_folder().with_suffix(".json")
    tiny_config(family, **SIZES).to_json_file(config)
    out = shop.train(str(config), steps=1, lr=0.0, date=OPTIONS["date"], **options)
    step = out / "checkpoints/step-00000001"
    tensors = load_file(step / "rank-00000.safetensors")
    weights = sorted(name for name in tensors if not name.startswith("optimizer/"))
    checksum = 0
    for name in weights:
        checksum = zlib.crc32(name.encode() + tensors[name].numpy().tobytes(), checksum)
    settings = json.loads((step / "manifest.json").read_text())["state"]["settings"]
    return {"lora_targets": settings["lora_targets"], "weights": checksum}


def store(root):
    shop = Workshop(root)
    for name, (source, options) in RUNS.items():
        family, model = source.removesuffix(".json"), root / source
        if source == family:
            tiny_model(family, **SIZES).save_pretrained(model)
            byte_tokenizer().save_pretrained(model)
        else:
            tiny_config(family, **SIZES).to_json_file(model)
        shop.train(str(model), root / name, stop_at=3, **OPTIONS, **options)
        whole = shop.train(str(model), **OPTIONS, **options)
        shutil.copy(whole / "metrics.jsonl", root / f"{name}.metrics.jsonl")
        shutil.copy(whole / "model/model.safetensors", root / f"{name}.export.safetensors")
    first = {family: first_weights(shop, family, lora=2) for family in FAMILY_NAMES}
    (root / "first_weights.json").write_text(json.dumps(first, indent=1) + "\n")
    for pattern in ("held_out.jsonl", "*/training.png", "*/.lock", "folder-*"):
        for path in root.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    store(Path(sys.argv[1]))
