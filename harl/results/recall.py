"""How a user gets a network's stored winners again."""

import json
import shlex

from harl.driver.run import Run
from harl.graph.importers.input_shapes import InputShapes
from harl.targets.text import spelt


def recall_of(run: Run) -> str:
    """A shell command that exports the network, or a Python call if no command can name it."""
    request, target, folder = run.request, spelt(run.device.config), str(run.log.folder)
    shapes = request.inputs
    if not isinstance(request.workload, str) or not isinstance(shapes, InputShapes | None):
        options = f", ranges={request.ranges}" * bool(request.ranges)
        options += ", dynamic_shapes=dynamic_shapes" * (request.dynamic_shapes is not None)
        return (
            f"harl.tune_network(model, example_inputs, {target!r}, max_trials=0, "
            f'work_dir={folder!r}{options}).export("network.so")'
        )
    words = ["harl", "tune", request.workload, "--target", json.dumps(target)]
    for name, shape in shapes.by_name.items() if shapes else ():
        words.append(f"--shape={name}={'x'.join(map(str, shape))}")
    words += [f"--range={name}={low}..{high}" for name, (low, high) in request.ranges.items()]
    return shlex.join([*words, "--max-trials", "0", "--work-dir", folder, "--export", "network.so"])
