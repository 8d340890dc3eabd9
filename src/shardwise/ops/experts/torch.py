"""The experts on torch's `grouped_mm`, for a GPU where Triton fails. See `reference`."""

from functools import partial

from shardwise.ops.experts import layer
from shardwise.ops.experts.steps import Steps
from shardwise.ops.gmm import torch as gmm_kernels

obstacle = gmm_kernels.obstacle
forward = partial(layer.forward, Steps(gmm_kernels))
backward = partial(layer.backward, Steps(gmm_kernels))
