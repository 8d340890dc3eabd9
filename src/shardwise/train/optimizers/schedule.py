"""The learning rate of each step."""

import math

from shardwise.train.options import TrainOptions


def learning_rate(options: TrainOptions, step: int) -> float:
    """Rises to the peak at step `warmup`, and falls to `min_lr_ratio` of it at the last step."""
    assert options.lr is not None and options.steps is not None and options.warmup is not None
    peak = max(options.warmup, 1)
    if step <= peak:
        return options.lr * step / peak
    progress = (step - peak) / (options.steps - peak)
    left = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }[options.schedule]
    return options.lr * (options.min_lr_ratio + (1 - options.min_lr_ratio) * left)
