"""All that decides a rank's share of the model, with no weights, data or processes behind it."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardwise.families import Family, Sizes, family_of
from shardwise.train.degrees import ParallelDims, arrange
from shardwise.train.lora import Lora, choose_lora
from shardwise.train.options import DTYPES, TrainOptions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class TrainSpec:
    config: "PreTrainedConfig"
    family: Family
    sizes: Sizes
    options: TrainOptions
    seq_len: int
    dims: ParallelDims
    lora: Lora | None
    routed_layers: tuple[int, ...]
    """The layers that have experts."""

    @staticmethod
    def of(
        config: "PreTrainedConfig",
        options: TrainOptions,
        seq_len: int,
        world_size: int | None = None,
    ) -> "TrainSpec":
        """Refuses an unsupported model, an impossible layout and unknown LoRA targets."""
        family = family_of(config.to_dict())
        sizes = family.sizes(config.to_dict())
        dims = arrange(options, sizes, seq_len, world_size)
        model = _meta_model(config, torch.float32)
        lora = choose_lora(options, model, family)
        routed = tuple(
            index
            for index, layer in enumerate(model.get_submodule(family.layers).children())
            if family.experts and family.experts.module in dict(layer.named_modules())
        )
        return TrainSpec(config, family, sizes, options, seq_len, dims, lora, routed)

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.options.dtype]

    @property
    def router_loss(self) -> float:
        if self.options.router_loss is not None:
            return self.options.router_loss
        return getattr(self.config, "router_aux_loss_coef", None) or 0.0

    def meta_model(self) -> nn.Module:
        """The whole model with no storage. Frozen weights need no fp32 master copy."""
        return _meta_model(self.config, self.compute_dtype if self.lora else torch.float32)


def _meta_model(config: "PreTrainedConfig", dtype: torch.dtype) -> nn.Module:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
