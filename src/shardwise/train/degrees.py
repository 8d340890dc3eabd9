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
    dp, cp, pp = _data_degree(options, world_size), options.cp, options.pp
    if (ranks := dp * cp * options.tp * pp) > MOST_RANKS:
        raise UsageError(f"dp x cp x tp x pp is {ranks:,}, past the limit of {MOST_RANKS:,} ranks.")
    if dp % options.replicas:
        raise UsageError(
            f"--replicas {options.replicas} must divide dp, which is {dp}. Each replica takes an "
            "equal share of the data-parallel ranks."
        )
    replica = Mesh(dp=dp // options.replicas, cp=cp, tp=options.tp)
    try:
        splits_width = sizes.splits_expert_width
        experts = expert_mesh(replica, options.ep, options.etp, splits_width=splits_width)
    except UsageError as error:
        note = f" Here dp counts one replica's ranks, and --dp is {options.replicas} times that."
        raise UsageError(f"{error}{note * (options.replicas > 1)}") from None
    rows, own_tokens = math.ceil(options.batch / dp), math.ceil(seq_len / cp)
    micro_batch = min(options.micro_batch or _micro_batch(rows, own_tokens, pp), rows)
    return ParallelDims(
        dp=dp,
        tp=options.tp,
        ep=options.ep,
        etp=experts.degree("etp"),
        stages=_stages(options, sizes.layers),
        micro_batch=micro_batch,
        micro_batches=_schedulable(math.ceil(rows / micro_batch), pp, options.vp),
        cp=cp,
        replicas=options.replicas,
        vp=options.vp,
    )


def _data_degree(options: TrainOptions, world_size: int | None) -> int:
    if world_size is None:
        group = options.ep * (options.etp or 1)
        return options.dp or options.replicas * group // math.gcd(group, options.cp * options.tp)
    others = options.cp * options.tp * options.pp
    dp = options.dp or max(world_size // others, 1)
    if dp * others != world_size:
        raise UsageError(
            f"torchrun started {world_size} processes, but dp x cp x tp x pp is {dp} x "
            f"{options.cp} x {options.tp} x {options.pp} = {dp * others}. Make the two equal."
        )
    return dp


def _schedulable(micro_batches: int, pp: int, vp: int) -> int:
    """With as many empty ones as the schedule needs.

    1F1B needs one for each rank, which fill what would be bubble. The interleaved schedule takes
    them in equal rounds of at least that many.
    """
    counts = itertools.count(max(micro_batches, pp))
    return next(count for count in counts if vp == 1 or count % (count // pp) == 0)


def _micro_batch(rows: int, seq_len: int, stages: int) -> int:
    """The most rows within the token budget that leave no padding and keep every stage busy."""
    most = min(_MICRO_BATCH_TOKENS // seq_len, rows if stages == 1 else rows // (2 * stages))
    return next((size for size in range(most, 1, -1) if rows % size == 0), 1)


def _stages(options: TrainOptions, layers: int) -> tuple[range, ...]:
    count = options.pp * options.vp
    if options.vp > 1 and options.pp == 1:
        raise UsageError(
            f"--vp {options.vp} interleaves the stages of a pipeline. Add --pp, or leave it out."
        )
    if count > layers:
        asked = f"--pp {options.pp}" + f" x --vp {options.vp}" * (options.vp > 1)
        raise UsageError(f"{asked} is more than the model's {layers} layers. Each stage needs one.")
    given = comma_separated(options.stage_layers)
    if not given:
        return tuple(even_share(layers, count, stage) for stage in range(count))
    counts = [int(each) if each.isdecimal() else 0 for each in given]
    if len(counts) != count or sum(counts) != layers or 0 in counts:
        raise UsageError(
            f"--stage-layers {','.join(given)} must give each of the {count} stages at least "
            f"one layer, and add up to the model's {layers}."
        )
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
