"""The work folder of a part of a graph. A part that has one with trials is not tuned again."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from harl.core.files import cache_folder, work_folder
from harl.core.json_lines import Json
from harl.runtime.threads import claim_threads
from harl.sizes.ranges import Coverage
from harl.targets.text import target_config
from harl.torch_backend.weights import Roles


def folder_of(
    module: torch.fx.GraphModule,
    coverage: Coverage | None,
    roles: Roles,
    options: Mapping[str, Json],
    target: object,
) -> Path:
    """Its name is a digest of all that decides the part's kernels and their speeds."""
    from tvm.target import codegen

    likes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    kinds: list[object] = [
        (tuple(x.shape), x.dtype, x.device.type) if isinstance(x, torch.Tensor) else x
        for x in likes
    ]
    kinds += [coverage.tuned] if coverage and coverage.tuned else []
    kinds += [roles.live] if roles.live else []
    # Without the variables' names, which follow the model's, and without any address.
    steps = [
        (node.target, torch.fx.node.map_arg((node.args, node.kwargs), lambda _: 0))
        for node in module.graph.nodes
        if node.op != "placeholder"
    ]
    cpu = codegen.llvm_get_system_cpu()
    machine = cpu, claim_threads(None), options.get("target"), *_gpu_model(target)
    text = re.sub(r" at 0x[0-9a-f]+", "", repr((kinds, steps, machine)))
    parent = work_folder(options.get("work_dir") or cache_folder(), "")
    return work_folder(parent / hashlib.sha256(text.encode()).hexdigest()[:16], "")


def _gpu_model(target: object) -> list[str]:
    """Empty for a CPU."""
    from harl.runtime.cuda import local_gpu
    from harl.runtime.gpu_call import torchs_device_kept

    if (config := target_config(target)).get("kind") != "cuda":
        return []
    with torchs_device_kept():
        return [local_gpu(int(config.get("gpu", 0))).device_name]
