"""A drop-in's batch, while it has no stock schedule that a plan's record could fall back on."""

from harl.core.sketch import Mask
from harl.search_policies.engine.search import Candidate, Proposal, Search

FALLBACK_SHARE = 0.75


def opening_batch(
    search: Search[Candidate], count: int, fallbacks: Mask, plans: Mask
) -> list[Proposal[Candidate]]:
    """Most of it comes from the sketches that can give `fallbacks`, and the rest from `plans`."""
    batch = search.propose(max(int(count * FALLBACK_SHARE), 1), among=fallbacks)
    if not batch:
        return search.propose(count, among=~plans)
    batch += search.propose_start() if len(batch) < count else []
    return batch + search.propose(count - len(batch), among=plans)
