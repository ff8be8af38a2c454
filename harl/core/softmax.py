"""The kinds of softmax in attention."""

import enum


class Softmax(enum.IntEnum):
    """What a row gives whose shares are undefined. Logs hold these numbers."""

    PLAIN = 0
    MASKED = 1
    """Zeros, if all its scores are minus infinity."""
    CLEANED = 2
    """Zeros, also for a NaN among them."""
