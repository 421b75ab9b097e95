"""`stats`: how fast a job runs, where its time goes, and how its tokens spread over the experts."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.utils import timing


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A model's figures over some time. Tokens are those of all ranks, and the shares are of this rank's time.

    Attributes:
        seconds: The time from the first forward pass until `stats` was called.
        tokens: How many went through forward passes, with padding. A replayed pass does not count.
        tokens_per_second: The one divided by the other.
        host_experts_share: The share of time in which the CPU computed experts.
        copies_share: The share in copies to and from the GPU, which first wait for the work that it has queued.
        waiting_share: The share in exchanging tokens with other ranks, most of which is waiting for them.
        expert_load: Token counts, as int64 [expert layers, experts]. A layer with fewer experts ends in zeros.
    """

    seconds: float
    tokens: int
    host_experts_share: float
    copies_share: float
    waiting_share: float
    expert_load: Tensor

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def scalars(self) -> dict[str, float]:
        """Return the speed, the shares, and `load_imbalance`: a layer's highest load over its mean, on average."""
        load = self.expert_load[self.expert_load.sum(1) > 0].double()
        names = "tokens_per_second", "host_experts_share", "copies_share", "waiting_share"
        imbalance = (load.amax(1) / load.mean(1)).mean().item() if len(load) else 1.0
        return {name: getattr(self, name) for name in names} | {"load_imbalance": imbalance}

    def __sub__(self, earlier: "Stats") -> "Stats":
        """Return the figures for the time since an earlier call."""
        seconds = self.seconds - earlier.seconds

        def share(name: str) -> float:
            spent = getattr(self, name) * self.seconds - getattr(earlier, name) * earlier.seconds
            return max(spent, 0) / seconds if seconds else 0.0

        return Stats(
            seconds=seconds,
            tokens=self.tokens - earlier.tokens,
            host_experts_share=share("host_experts_share"),
            copies_share=share("copies_share"),
            waiting_share=share("waiting_share"),
            expert_load=self.expert_load - earlier.expert_load,
        )

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:,.1f} tokens/s, with {self.host_experts_share:.0%} of the time in host experts, "
            f"{self.copies_share:.0%} in copies and {self.waiting_share:.0%} waiting for other ranks"
        )


def stats(model: nn.Module) -> Stats:
    """Return a model's figures since `prepare`. Subtract an earlier result to get those since then.

    It waits for neither the GPU nor other ranks, so one rank alone may call it.
    """
    usages = [layer.usage for layer in hosted_layers(model)]
    if not usages:
        raise ValueError("This model has no experts on the engine. Call `stats` after `prepare`, with KT on.")
    now = time.perf_counter()
    start, before = min((u.start for u in usages if u.start), key=lambda pair: pair[0], default=(now, timing.seconds))
    shares = {kind: (timing.seconds[kind] - before[kind]) / (now - start) if now > start else 0.0 for kind in before}
    return Stats(
        seconds=now - start,
        tokens=round(max(usage.tokens for usage in usages)),
        host_experts_share=shares["host_experts"],
        copies_share=shares["copies"],
        waiting_share=shares["other_ranks"],
        expert_load=nn.utils.rnn.pad_sequence([torch.from_numpy(u.load.copy()) for u in usages], batch_first=True),
    )
