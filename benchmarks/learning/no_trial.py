"""The first choice beside a tuned kernel: `python -m benchmarks.learning.no_trial`."""

from pathlib import Path

import click

from benchmarks.learning.comparison import Side, compared


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--time", "seconds", default=30.0, show_default=True, help="Of the tuned side.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seeds: int, seconds: float, folder: Path | None) -> None:
    """NAMES are as for `benchmarks.learning`. By default they are the held-out programs."""
    sides: tuple[Side, Side] = (
        lambda subject, seed: subject.tuned({}, seed, max_trials=0),
        lambda subject, seed: subject.tuned({}, seed, time_limit_s=seconds),
    )
    compared(names or ["held_out"], seeds, folder, f"No trial, over {seconds:g} s", sides)


if __name__ == "__main__":
    main()
