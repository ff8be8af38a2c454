"""`torch.compile(model, backend="harl")`."""

from collections.abc import Callable, Mapping, Sequence

import torch

from harl.core.json_lines import Json
from harl.torch_backend.compiled import CompiledGraph
from harl.torch_backend.options import OPTIONS, Setup, checked

TIME_LIMIT_S = 60.0


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[torch.Tensor],
    options: Mapping[str, Json] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Each graph is tuned at its first call, once for all processes."""
    setup = Setup(checked(options or {}, "The backend", OPTIONS, TIME_LIMIT_S))
    compiled = CompiledGraph(graph, example_inputs, setup)
    # Left to itself PyTorch would compile with, and inside, our own tracing.
    run: Callable[..., object] = torch.compiler.disable(compiled.run)  # type: ignore[no-untyped-call]
    return run
