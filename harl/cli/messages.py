"""How a command ends when something is wrong."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator

import click

from harl.core.errors import HarlError

INTERRUPTED = 130


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """A warning or an error is one message, with no traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    except HarlError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Stopped by Ctrl-C. Any finished trials are kept.", err=True)
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # Collecting TVM's and torch's objects at exit would take a second.
