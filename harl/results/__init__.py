"""What a run returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harl.results.operator import Result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the best kernel so far has been stored."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result
