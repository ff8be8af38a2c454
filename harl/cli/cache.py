"""`harl cache`."""

import click

from harl.cli.messages import plainly
from harl.core import units
from harl.core.errors import HarlError
from harl.store import libraries
from harl.store.cache import Cache


@click.group("cache")
def commands() -> None:
    """The winners of earlier runs, from which each new run starts."""


@commands.command("list")
def _list() -> None:
    """Print each winner, by its device."""
    with plainly():
        winners = (cache := Cache()).winners()
    click.echo(f"{cache.folder.parent} holds {units.count(len(winners), 'winner')}.")
    for device in dict.fromkeys(found := [_device(each.target) for each in winners]):
        click.echo(f"\n{device}")
        for each in (w for w, its in zip(winners, found, strict=True) if its == device):
            note = " (imported, and not yet checked here)" * each.imported
            click.echo(f"  {units.latency(each.latency_s):>10}  {each.name}{note}")


@commands.command("export")
@click.argument("file")
def _export(file: str) -> None:
    """Write all the winners to one file, for others to import."""
    with plainly():
        click.echo(f"Wrote {units.count(Cache().export_to(file), 'winner')} to {file}.")


@commands.command("import")
@click.argument("file")
def _import(file: str) -> None:
    """Take a file's winners, where they are new or faster. Each is checked at its first use."""
    with plainly():
        taken, count = Cache().import_from(file)
    click.echo(f"Took {taken} of {units.count(count, 'winner')}.")


@commands.command()
@click.option("--days", default=90.0, show_default=True, help="Unused for so long. 0 is all.")
def prune(days: float) -> None:
    """Remove the winners, and `harl.jit`'s libraries, that no run has used of late."""
    with plainly():
        if not days >= 0:
            raise HarlError(f"--days is {days}. Give a number from 0 up.")
        click.echo(f"Removed {units.count(Cache().prune(days), 'winner')}.")
        libraries.prune(days)


def _device(target: dict[str, object]) -> str:
    words = (target.get(key) for key in ("mtriple", "mcpu", "arch"))
    threads = f", {target['num-cores']} thread(s)" if "num-cores" in target else ""
    return ascii(" ".join(map(str, filter(None, words))) + threads)[1:-1][:200]
