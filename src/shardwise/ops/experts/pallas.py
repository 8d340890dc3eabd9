"""The experts around Pallas's grouped matmul. `reference` gives the meanings.

The gathers, the gate and the combine are plain PyTorch, which XLA fuses.
"""

from functools import partial

from shardwise.ops.experts import layer
from shardwise.ops.experts.steps import Steps
from shardwise.ops.gmm import pallas as gmm_kernels

forward = partial(layer.forward, Steps(gmm_kernels))
backward = partial(layer.backward, Steps(gmm_kernels))
obstacle = gmm_kernels.obstacle
