"""What the trial adds to the start of a LoRA run, for full-size default configurations."""

import os
import tempfile
import time

from benchmarks import harness
from shardwise.train.options import TrainOptions
from shardwise.train.trials.trial import tried_spec
from tests.model.zoo import default_config

TYPES = ("llama", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "kimi_linear", "deepseek_v4")


def seconds(config):
    start = time.perf_counter()
    tried_spec(config, TrainOptions(lora=8), 1024)
    return time.perf_counter() - start


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SHARDWISE_CACHE"] = cache
        rows = [
            {"type": name, "seconds": seconds(config), "cached": seconds(config)}
            for name in options.types
            for config in [default_config(name)]
        ]
    harness.report({"The trial": rows}, options)


if __name__ == "__main__":
    main()
