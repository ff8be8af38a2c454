"""The search beside itself with learning off: `python -m benchmarks.learning [FILE.py]`."""

from pathlib import Path

import click

from benchmarks.learning.comparison import Side, compared
from benchmarks.learning.variants import LEARNING_OFF, Variant


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--trials", default=64, show_default=True, type=click.IntRange(0))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seeds: int, trials: int, folder: Path | None) -> None:
    """Each of NAMES is a file that defines `tensors()`, a program or a family of
    `benchmarks.programs`, or a named operator. By default they are that benchmark's programs.

    The last word is the geometric mean of the winners' speed, with learning over without.
    """

    def side(variant: Variant) -> Side:
        return lambda subject, seed: subject.tuned(variant, seed, max_trials=trials)

    sides = side({}), side(LEARNING_OFF)
    mean = compared(names, seeds, folder, f"{trials} trials, on over off", sides)
    click.echo(f"\nWith learning, over without: {mean:.3f}")


if __name__ == "__main__":
    main()
