"""A network's outputs, under the names that the original gives them."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from harl.core.forks import between_forks
from harl.runtime import arrays
from harl.runtime.signature import Output


class Outputs(tuple[Any, ...]):
    """A tuple that also answers `.logits` and `["logits"]`."""

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)


_REGISTERING = threading.RLock()


@cache
@between_forks
def _make_known_to_torch() -> None:
    """PyTorch's tree functions look into a plain tuple, and not into one of a subclass."""
    from torch.utils._pytree import SUPPORTED_NODES, register_pytree_node

    with _REGISTERING:  # Threads may make their first calls together, and a second try raises.
        if Outputs not in SUPPORTED_NODES:
            register_pytree_node(Outputs, lambda all_: (list(all_), None), lambda x, _: tuple(x))


def with_names(values: Sequence[Any], declared: Sequence[Output] | None) -> Any:
    """One comes bare. If it is a torch tensor, it answers to its name too."""
    named: dict[str, Any] = {}
    for value, output in zip(values, declared or (), strict=False):
        if output.name is not None:
            named[output.name] = (*named.get(output.name, ()), value) if output.nested else value
    if isinstance(named.get("cache"), tuple):  # As in `transformers`, its old name works too.
        named.setdefault("past_key_values", named["cache"])
    if len(values) == 1:
        (value,) = values
        for name in named if arrays.is_torch(value) else ():
            if not hasattr(value, name):
                # An alias: the tensor itself would stay alive until the next collection.
                setattr(
                    value, name, (value.detach(),) if named[name] is not value else value.detach()
                )
        return value
    if not named:
        return tuple(values)
    if "torch" in sys.modules:
        _make_known_to_torch()
    vars(outputs := Outputs(values)).update(named)
    return outputs
