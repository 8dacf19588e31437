"""Which waiting job a replica takes next. Plain data in and out."""

from collections.abc import Callable, Collection, Sequence

from warmkiln_service.jobs.records import WaitingQueue

HEAD_START_SECONDS = 0.5  # for a replica that is idle and has the model in memory
_WARM_LEAD_SECONDS = 60  # how much longer a job may wait than one whose model is in memory


def in_order(
    queues: Sequence[WaitingQueue],
    used: Callable[[str], float],
    warm_models: Collection[str],
    is_busy: bool,
) -> list[WaitingQueue]:
    """Those to take from, the best first. `used` gives a caller's device time over its weight."""

    def is_due(queue: WaitingQueue) -> bool:
        is_first_choice = queue.model in warm_models and not is_busy
        return queue.waited is not None and (is_first_choice or queue.waited >= HEAD_START_SECONDS)

    def place(queue: WaitingQueue) -> tuple[float, float]:
        lead = _WARM_LEAD_SECONDS if queue.model in warm_models else 0
        return used(queue.caller), -(queue.waited or 0) - lead

    return sorted(filter(is_due, queues), key=place)
