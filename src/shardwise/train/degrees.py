"""From a run's options to its parallel degrees, checked and with their defaults."""

import itertools
import math

from shardwise.errors import UsageError
from shardwise.layout import Mesh, even_share
from shardwise.model.structure import Sizes
from shardwise.options import MOST_RANKS
from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.expert_parallel import expert_mesh
from shardwise.train.options import TrainOptions, comma_separated

_MICRO_BATCH_TOKENS = 4096


def arrange(
    options: TrainOptions, sizes: Sizes, seq_len: int, world_size: int | None = None
) -> ParallelDims:
    """Checks the layout and fills in its defaults. `world_size` is torchrun's, if it started us."""
    if not sizes.experts and (options.ep > 1 or options.etp is not None):
        raise UsageError(
            "--ep and --etp split experts, but this model has none that run through transformers' "
            "experts registry. Leave them out."
        )
    if sizes.experts and options.ep > sizes.experts:
        raise UsageError(
            f"--ep {options.ep} is more than the model's {sizes.experts} experts. "
            "Lower it, and split each expert's width with --tp."
        )
    dp = _data_degree(options, world_size)
    if (ranks := dp * options.tp * options.pp) > MOST_RANKS:
        raise UsageError(f"dp x tp x pp is {ranks:,}, past the limit of {MOST_RANKS:,} ranks.")
    stage, splits_width = Mesh(dp=dp, tp=options.tp), sizes.splits_expert_width
    etp = expert_mesh(stage, options.ep, options.etp, splits_width=splits_width).degree("etp")
    rows = math.ceil(options.batch / dp)
    micro_batch = min(options.micro_batch or _micro_batch(rows, seq_len, options.pp), rows)
    return ParallelDims(
        dp=dp,
        tp=options.tp,
        ep=options.ep,
        etp=etp,
        stages=_stages(options, sizes.layers),
        micro_batch=micro_batch,
        # 1F1B needs a micro-batch for each stage. Those that we add fill what would be bubble.
        micro_batches=max(math.ceil(rows / micro_batch), options.pp),
    )


def _data_degree(options: TrainOptions, world_size: int | None) -> int:
    if world_size is None:
        group = options.ep * (options.etp or 1)
        return options.dp or group // math.gcd(group, options.tp)
    replica = options.tp * options.pp
    dp = options.dp or max(world_size // replica, 1)
    if dp * replica != world_size:
        raise UsageError(
            f"torchrun started {world_size} processes, but dp x tp x pp is "
            f"{dp} x {options.tp} x {options.pp} = {dp * replica}. Make the two equal."
        )
    return dp


def _micro_batch(rows: int, seq_len: int, stages: int) -> int:
    """The most rows within the token budget that leave no padding and keep every stage busy."""
    most = min(_MICRO_BATCH_TOKENS // seq_len, rows if stages == 1 else rows // (2 * stages))
    return next((size for size in range(most, 1, -1) if rows % size == 0), 1)


def _stages(options: TrainOptions, layers: int) -> tuple[range, ...]:
    if options.pp > layers:
        raise UsageError(
            f"--pp {options.pp} is more than the model's {layers} layers. Each stage needs one."
        )
    given = comma_separated(options.stage_layers)
    if not given:
        return tuple(even_share(layers, options.pp, stage) for stage in range(options.pp))
    counts = [int(count) if count.isdecimal() else 0 for count in given]
    if len(counts) != options.pp or sum(counts) != layers or 0 in counts:
        raise UsageError(
            f"--stage-layers {','.join(given)} must give each of the {options.pp} stages at least "
            f"one layer, and add up to the model's {layers}."
        )
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
