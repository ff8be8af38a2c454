"""A place in the graph that can be computed in several ways. All are tuned, and one is kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax

from harl.frontend.network.graph import Graph, name_of

CHOICE = "call_pure_packed"
_MARK = "harl.one_of"


def choice_among(graph: Graph, options: Sequence[Any]) -> Any:
    """A call that no pass looks into, and that is gone before the graph is compiled."""
    return graph.emit(relax.call_pure_packed(_MARK, *options, ty_args=options[0].ty))


def options_of(expr: Any) -> list[Any]:
    """Empty for any other expression."""
    marked = name_of(expr) == CHOICE and getattr(expr.args[0], "global_symbol", "") == _MARK
    return list(expr.args)[1:] if marked else []
