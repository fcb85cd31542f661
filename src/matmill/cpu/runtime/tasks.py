"""How much work is worth a thread, and how finely threads share it."""

#: In cycles. Waking and joining a spinning worker takes about a quarter of this.
_WORTH_A_THREAD = 12_000

#: What one core reads from beyond its own caches.
COLD_BYTES_PER_CYCLE = 4

#: Enough for a thread that falls behind to be relieved of most of its share.
TASKS_PER_THREAD = 16


def threads_for(cycles: float, limit: int) -> int:
    """How many threads that much work keeps busy."""
    return max(1, min(limit, int(cycles / _WORTH_A_THREAD)))
