"""What is known about each rank, and whether that means that the job cannot go on.

Time alone never stops a job: while one rank is busy, the others may wait for it as long as it takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

BEAT = 0.5  # seconds between two reports
# torch's default. Ranks that all wait at one point of the program may be in one long transfer.
_TRANSFER_TIMEOUT = 30 * 60


@dataclass
class Status:
    rank: int
    machine: str
    timeout: float
    passes: int = 0  # forward passes that it has come to
    inside: str = ""  # where it is in the last of them, as words that go before its number
    error: str = ""  # with which it left its last pass. The script may have caught it.
    waiting: str = ""  # the collective in which it is blocked
    collectives: int = 0
    is_suspended: bool = False
    still: float = 0  # seconds for which its `activity` has not changed
    fault: str = ""  # what has ended it, or is about to
    is_effect: bool = False  # whether another rank's fault would explain that
    is_leaving: bool = False  # by itself, with or without a fault
    is_gone: bool = False

    @property
    def has_finished(self) -> bool:
        return self.is_leaving and not self.fault

    @property
    def activity(self) -> tuple[object, ...]:
        return self.passes, self.inside, self.error, self.waiting, self.collectives, self.is_suspended, self.is_leaving


def verdict(ranks: Sequence[Status], timeout: float, is_settled: bool) -> str:
    """Why the job must stop, or nothing. Until it `is_settled`, news of a fault's cause may still be on its way."""
    if cause := next((each for each in ranks if each.fault and not each.is_effect), None):
        return _blame(cause) + overview([each for each in ranks if each is not cause])
    alive = [each for each in ranks if not each.is_gone]
    if any(each.fault for each in ranks):
        has_cause = any(each.has_finished for each in ranks)
        return _disagreement(ranks) + overview(ranks) if has_cause or is_settled else ""
    if frozen := next((each for each in alive if each.is_suspended and each.still >= timeout), None):
        return f"Rank {frozen.rank}, on {frozen.machine}, has been suspended for {timeout:g} s (`kt_timeout`)."
    if len({(each.passes, each.inside, each.is_leaving) for each in ranks}) == 1:
        timeout = max(timeout, _TRANSFER_TIMEOUT)
    if any(each.waiting for each in alive) and all(is_stuck(each, ranks, timeout) for each in alive):
        return f"{_disagreement(ranks)} No rank has moved for {timeout:g} s (`kt_timeout`).{overview(ranks)}"
    return ""


def is_stuck(rank: Status, ranks: Sequence[Status], seconds: float) -> bool:
    """Whether it has waited for so long, or has walked out of the script, or of a pass in which another rank waits."""
    is_missed = rank.error and any(
        other.waiting and other.inside and other.passes == rank.passes for other in ranks if not other.is_gone
    )
    return bool(rank.waiting or rank.is_leaving or is_missed) and rank.still >= seconds and not rank.is_suspended


def _blame(rank: Status) -> str:
    return f"Rank {rank.rank}, on {rank.machine}, {rank.fault}"


def _disagreement(ranks: Sequence[Status]) -> str:
    if failed := next((each for each in ranks if each.error), None):
        return f"Rank {failed.rank} left a pass with an error, and the other ranks cannot go on without it."
    # A rank that was sent SIGTERM comes before those that then lost their connection to it.
    ended = min((each for each in ranks if each.fault), key=lambda each: each.is_leaving, default=None)
    fewest, most = min(ranks, key=lambda each: each.passes), max(ranks, key=lambda each: each.passes)
    if fewest.passes != most.passes and (fewest.has_finished or not ended):
        return (
            f"Rank {most.rank} runs more forward passes than rank {fewest.rank}. Experts are split between ranks, so "
            "every rank must run the same ones, in evaluation and generation too."
        )
    if finished := next((each for each in ranks if each.has_finished), None):
        return f"Rank {finished.rank} exited before the other ranks had finished."
    if ended:
        return _blame(ended)
    return "The ranks wait for each other in different places. Every rank must make the same calls."


def overview(ranks: Sequence[Status]) -> str:
    """A line for each set of ranks that are doing the same."""
    alike: dict[str, list[str]] = {}
    for each in ranks:
        alike.setdefault(_doing(each), []).append(str(each.rank))
    return "".join(f"\n  rank {', '.join(numbers)}, {doing}" for doing, numbers in alike.items())


def _doing(rank: Status) -> str:
    place = f"{rank.inside or 'after forward pass'} {rank.passes}" if rank.passes else "before any forward pass"
    state = "has exited" if rank.is_leaving else f"waits in {rank.waiting}" if rank.waiting else "is busy"
    now = rank.fault or state
    return f"{place}: {now}" + (f". Before that it {rank.error}" if rank.error not in ("", rank.fault) else "")
