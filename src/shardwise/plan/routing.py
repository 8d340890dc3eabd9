"""What a router is assumed to do, since meta tensors have no values to route by."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from shardwise.layout import even_share
from shardwise.model.structure import Sizes
from shardwise.parallel.dims import ParallelDims


def busiest_load(experts: int, ep: int, spread: float) -> float:
    """The busiest of `ep` ranks' tokens over their share, if experts' loads vary independently.

    `spread` is the standard deviation of an expert's load, over the mean.
    """
    highest = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))  # Blom's, for `ep` normal draws
    return 1 + highest * spread * math.sqrt(ep / experts)


@dataclass(frozen=True)
class AssumedRouting:
    """Each token picks its experts uniformly, but the first rank's get `skew` times their share."""

    sizes: Sizes
    dims: ParallelDims
    skew: float

    def counts(self, tokens: int) -> list[list[int]]:
        """The rows that the first rank of an expert group sends to each rank, and receives."""
        ep, etp = self.dims.ep, self.dims.etp
        chances = [self._chance(self._held(index)) for index in range(ep)]
        chances[0] = min(chances[0] * self.skew, 1.0)
        sent = [round(tokens * chance) for chance in chances for _ in range(etp)]
        return [sent, [sent[0]] * len(sent)]

    def slots(self, tokens: int) -> int:
        """How many choices of that many tokens fall on the first rank's experts."""
        top_k, share = self.sizes.top_k, self._held(0) / max(self.sizes.experts, 1)
        return round(tokens * min(top_k * share * self.skew, top_k, self._held(0)))

    def _held(self, index: int) -> int:
        return len(even_share(self.sizes.experts, self.dims.ep, index))

    def _chance(self, held: int) -> float:
        """That a token picks any of `held` experts."""
        experts, top_k = self.sizes.experts, self.sizes.top_k
        return 1 - math.comb(experts - held, top_k) / math.comb(experts, top_k)
