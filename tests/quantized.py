"""Quantized releases of tiny models, written and decoded by each format's own library."""

import json
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file


def edit(folder, tensors=None, **settings):
    """Changes a release in place. `tensors` gets the stored ones to edit."""
    folder = Path(folder)
    if tensors:
        tensors(stored := load_file(folder / "model.safetensors"))
        save_file({k: v.clone() for k, v in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def loaded(folder, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", **options
    )


def mxfp4(source, folder):
    """transformers can write it only on a GPU, so the codes are drawn."""
    generator = torch.Generator().manual_seed(0)

    def draw(stored):
        for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = stored.pop(name).shape
            blocks, kind = (experts, outputs, inputs // 32), {"generator": generator}
            stored[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), **kind).byte()
            stored[f"{name}_scales"] = torch.randint(120, 124, blocks, **kind).byte()

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    shutil.copytree(source, folder)
    return edit(folder, draw, quant_method="mxfp4", modules_to_not_convert=skipped)


def fp8(source, folder, block=(32, 32), **settings):
    """Its quantizer leaves alone a matrix that is not made of whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, **settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def encode(stored):
        names = [name for name in stored if re.search(r"proj\w*\.weight$", name)]
        stored |= quantizer.convert({name: stored[name] for name in names})

    shutil.copytree(source, folder)
    return edit(folder, encode, **config.to_dict())


def compressed(source, folder, dtype=torch.float32, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    model, args = loaded(source, dtype), ct.QuantizationArgs(**{"num_bits": 4, **weights})
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=args)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        shape = module.weight_scale.shape
        groups = module.weight.detach().view(*shape, -1)
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero_point)
    kind = "pack-quantized" if args.type == "int" else "float-quantized"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=kind)
    compressor.compress_model(model)
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return str(folder)


def bitsandbytes(source, folder, dtype=torch.float32, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **settings}
    config = transformers.BitsAndBytesConfig(**settings)
    shutil.copytree(source, folder)
    loaded(source, dtype, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return str(folder)


def decoded(folder, dtype=torch.float32):
    """The state that transformers and the format's library make of a release."""
    config = json.loads(Path(folder, "config.json").read_text())
    method = config["quantization_config"]["quant_method"]
    if method == "bitsandbytes":
        with torch.compiler.set_stance("force_eager"):
            state = loaded(folder, dtype, device_map="cpu").dequantize(dtype).to(dtype).state_dict()
        # Each of GPT-2's layers has become a plain linear one.
        return {k: x.T.contiguous() if ".c_" in k and x.ndim > 1 else x for k, x in state.items()}
    asked = {
        "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
        "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
        "compressed-tensors": lambda: transformers.CompressedTensorsConfig(run_compressed=False),
    }[method]()
    with warnings.catch_warnings(action="ignore"):
        return loaded(folder, dtype, quantization_config=asked).to(dtype).state_dict()
