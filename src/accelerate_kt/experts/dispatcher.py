"""Dispatching tokens to the ranks that hold their experts, and combining the results."""

import torch
from torch import Tensor

from accelerate_kt.experts.exchange import Exchange, all_to_all


class TokenDispatcher:
    """The routes of one pass. A token goes once to each rank that holds any of its experts. All calls are collective.

    It records no gradients: `dispatch` and `combine` are each other's backward pass, and the kernel calls them so.
    """

    def __init__(
        self,
        exchange: Exchange,
        choices: Tensor,
        num_experts: int,
        device: torch.device,
        needs_grad: bool,
        objection: str | None,
    ) -> None:
        """`choices` is [tokens, top_k], on the host. `device` is where the tokens are. All raise any `objection`."""
        self.exchange, ranks = exchange, exchange.ranks
        parts = ranks.parts(num_experts)
        rows_by_rank = [((choices >= p.start) & (choices < p.stop)).any(1).nonzero().flatten() for p in parts]
        rows, self._sent = torch.cat(rows_by_rank), [len(rows) for rows in rows_by_rank]
        replies = exchange.agree((self._sent, objection), needs_grad)
        for rank, (_, theirs) in enumerate(replies):
            if theirs:
                raise ValueError(f"On rank {rank}, {theirs}")
        self._received = [counts[ranks.rank] for counts, _ in replies]
        self._rows, self._tokens = rows.to(device), len(choices)
        received = all_to_all(choices.index_select(0, rows), ranks.group, self._sent, self._received)
        self.local_choices = received - parts[ranks.rank].start  # numbered from this rank's first expert

    def dispatch(self, values: Tensor) -> Tensor:
        """From a row for each of this rank's tokens, to a row for each token that its experts serve."""
        return all_to_all(values.index_select(0, self._rows), self.exchange.token_group, self._sent, self._received)

    def combine(self, values: Tensor) -> Tensor:
        """The way back. The rows that several ranks return for one token are summed."""
        returned = all_to_all(values, self.exchange.token_group, self._received, self._sent)
        return values.new_zeros(self._tokens, values.shape[1]).index_add_(0, self._rows, returned)
