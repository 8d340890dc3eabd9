"""The experts in plain PyTorch, for any device. Every back end has these two functions.

Their arguments are those of `layer.forward` and `layer.backward`, less the steps. Operands have any
strides, and all but the routing weights share one dtype. Results are fresh and contiguous.
"""

from functools import partial

from shardwise.ops.experts import layer
from shardwise.ops.experts.steps import Steps
from shardwise.ops.gmm import reference as gmm_kernels

forward = partial(layer.forward, Steps(gmm_kernels))
backward = partial(layer.backward, Steps(gmm_kernels))
