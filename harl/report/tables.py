"""Tables of figures, as the summary, the terminal and the page all show them."""

from collections.abc import Sequence
from dataclasses import dataclass

from harl.core import units
from harl.core.profile import KernelTime


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    """The last column is words, and the others are figures."""


def aligned(table: Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(["", *map(str.rjust, figures, widths), words]) for *figures, words in rows]
    return list(map(printable, lines))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def profile_table(profile: Sequence[KernelTime]) -> Table:
    def words(row: KernelTime) -> str:
        more = f" and {len(row.layers) - 1} more" if len(row.layers) > 1 else ""
        return f"{row.name}, at {row.layers[0]}{more}" if row.layers else row.name

    rows = [
        [
            f"{row.share:.1%}",
            str(row.calls),
            units.latency(row.latency_s),
            f"{row.roofline:.0%} of {row.bound:<7}",
            words(row),
        ]
        for row in profile
    ]
    header = ["share", "calls", "each", "roofline", "kernel"]
    return Table("Kernels, timed inside the network", header, rows)
