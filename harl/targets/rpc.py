"""Where the boards are."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.errors import HarlError


@dataclass(frozen=True)
class Rpc:
    """A TVM RPC tracker, and the key, or the keys, of the boards to measure on.

    The boards of all keys share one run, so they must all be able to run its target.
    """

    host: str
    port: int
    keys: str | Sequence[str]

    def __post_init__(self) -> None:
        host: object = self.host
        if not isinstance(host, str) or not re.fullmatch(r"[\w.:%-]+", host):
            raise HarlError(f"The tracker's host must be a name or an IP address, not {host!r}.")
        port: object = self.port
        if isinstance(port, str) and re.fullmatch(r"[0-9]{1,5}", port):
            port = int(port)  # As it comes from TVM_TRACKER_PORT.
        if not isinstance(port, numbers.Integral) or not 0 < int(port) < 2**16:
            raise HarlError(f"The tracker's port must be from 1 to 65535, not {port!r}.")
        keys: object = (self.keys,) if isinstance(self.keys, str) else self.keys
        if not (
            isinstance(keys, list | tuple | set | frozenset)
            and keys
            and all(isinstance(key, str) and re.fullmatch(r"\S+", key) for key in keys)
        ):
            raise HarlError(
                f"The boards' key must be the word that their servers got as --key, or a list of "
                f"such words, not {self.keys!r}."
            )
        object.__setattr__(self, "port", int(port))
        object.__setattr__(self, "keys", tuple(dict.fromkeys(keys)))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_rpc(address: str | None, keys: Sequence[str]) -> Rpc | None:
    """From the command line's `--rpc HOST:PORT` and `--key`s."""
    if address is None and not keys:
        return None
    if address is None or not keys:
        raise HarlError("--rpc and --key go together, as in --rpc 192.168.1.5:9190 --key rasp4.")
    match = re.fullmatch(r"\[?(.+?)\]?:([0-9]+)", address.strip())
    if match is None:
        raise HarlError(f"Can't read the tracker's address {address!r}. Type it as HOST:PORT.")
    return Rpc(match[1], int(match[2]), [key.strip() for key in keys])
