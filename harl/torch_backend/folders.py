"""The work folder of a part of a graph. A part that has one with trials is not tuned again."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from harl.core.files import cache_folder, typed_path, work_folder
from harl.core.json_lines import Json
from harl.runtime import arrays
from harl.runtime.threads import claim_threads
from harl.targets.text import target_config
from harl.torch_backend.weights import Roles

if TYPE_CHECKING:
    from harl.graph.importers.model import Model


def folder_of(
    module: torch.fx.GraphModule,
    model: Model,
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
    kinds += [model.coverage.tuned] if model.coverage and model.coverage.tuned else []
    kinds += ["function"] * model.is_function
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


def identity_of(
    module: torch.fx.GraphModule, roles: Roles, options: Mapping[str, Json]
) -> str | None:
    """All that its network computes, and where it is tuned. None if it calls another graph."""
    numbers, steps = {node: n for n, node in enumerate(module.graph.nodes)}, list[object]()
    for node in numbers:
        like, target = node.meta.get("val"), node.target
        if node.op == "get_attr":
            if not isinstance(held := getattr(module, str(target), None), torch.Tensor):
                return None
            target = hashlib.sha256(arrays.to_numpy(held, "A constant").tobytes()).hexdigest()
        operands = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")
        kind = (like.shape, like.stride(), like.dtype) if isinstance(like, torch.Tensor) else None
        steps.append((node.op, node.op != "placeholder" and str(target), operands, kind))
    folder = options.get("work_dir") and typed_path(options["work_dir"]).absolute()
    known = folder, options.get("target"), options.get("tolerance"), claim_threads(None)
    return repr((steps, roles, known, torch.__version__))


def _gpu_model(target: object) -> list[str]:
    """Empty for a CPU."""
    from harl.runtime.cuda import local_gpu
    from harl.runtime.gpu_call import torchs_device_kept

    if (config := target_config(target)).get("kind") != "cuda":
        return []
    with torchs_device_kept():
        return [local_gpu(int(config.get("gpu", 0))).device_name]
