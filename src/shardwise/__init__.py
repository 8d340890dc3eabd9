"""Train on any parallel layout and get the answer that one device would."""

from shardwise.checkpoint import convert_checkpoint
from shardwise.errors import UsageError
from shardwise.integrations import register_with_transformers
from shardwise.integrations.megatron_softmax import (
    AttnMaskType,
    FusedScaleMaskSoftmax,
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)
from shardwise.layout import Mesh, Partial, Replicate, Segment, Shard
from shardwise.model.completion import complete_table
from shardwise.ops.attention import attention
from shardwise.ops.experts import experts
from shardwise.ops.gmm import gmm, gmm_backward, tgmm
from shardwise.ops.quantized import QuantizedWeight, quantize
from shardwise.ops.softmax import scaled_softmax
from shardwise.parallel.parallelize import parallelize
from shardwise.parallel.saving import save_pretrained
from shardwise.parallel.state import clip_grad_norm_, full_state_dict
from shardwise.rules import declare_rule, rule_for
from shardwise.tensor.api import from_local, reshard, shard_tensor
from shardwise.tensor.comm.transport import record_collectives
from shardwise.tensor.dtensor import from_dtensor
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.strictness import strict
from shardwise.train.api import evaluate, train
from shardwise.train.faults import RunFailed
from shardwise.train.objectives import Sample
from shardwise.train.result import TrainResult

__all__ = [
    "AttnMaskType",
    "FusedScaleMaskSoftmax",
    "Mesh",
    "Partial",
    "QuantizedWeight",
    "Replicate",
    "RunFailed",
    "Sample",
    "Segment",
    "Shard",
    "ShardedTensor",
    "TrainResult",
    "UsageError",
    "attention",
    "clip_grad_norm_",
    "complete_table",
    "convert_checkpoint",
    "declare_rule",
    "evaluate",
    "experts",
    "from_dtensor",
    "from_local",
    "full_state_dict",
    "gmm",
    "gmm_backward",
    "parallelize",
    "quantize",
    "record_collectives",
    "register_with_transformers",
    "reshard",
    "rule_for",
    "save_pretrained",
    "scaled_masked_softmax",
    "scaled_softmax",
    "scaled_upper_triang_masked_softmax",
    "shard_tensor",
    "strict",
    "tgmm",
    "train",
]
