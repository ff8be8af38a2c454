"""The device of a call. With no trial to make, it needn't be at hand, or even be named."""

import json
import os
from dataclasses import replace

from harl.build.workers import ForkServer
from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.driver.request import Request
from harl.measure.device_runner import DeviceRunner
from harl.measure.devices import absent_device, device_for
from harl.report.progress import Progress
from harl.store import log
from harl.store.entries import TaskEntry, TrialEntry
from harl.targets.cpu import expanded
from harl.targets.device import DeviceSpec
from harl.targets.text import spelt


def with_folders_target(request: Request) -> Request:
    """With no target given, a folder's trials of boards or of a GPU say which it is, unless the
    folder has trials of this machine's CPU too."""
    if request.target is not None or not _only_compiles(request):
        return request
    entries = _entries(request)
    tasks = {each.id: each.target for each in entries.of(TaskEntry)}
    timed = [each for each in entries.of(TrialEntry) if each.latency_s and each.task in tasks]
    if any(x.device == DeviceRunner.name and tasks[x.task]["kind"] == "llvm" for x in timed):
        return request
    targets = {json.dumps(spelt(tasks[each.task])): tasks[each.task] for each in timed}
    if len(targets) > 1:
        raise HarlError(
            f"{request.work_dir} holds trials for several targets. Name one of them: "
            + ", ".join(f"'{each}'" for each in targets)
        )
    return replace(request, target=next(iter(targets.values()), None))


def device_of(
    request: Request, server: ForkServer, progress: Progress, *, may_be_absent: bool = True
) -> DeviceSpec:
    config = expanded(request.target)
    try:
        return device_for(config, request.rpc, server, progress.say, request.ends_at)
    except HarlError:
        if may_be_absent and _only_compiles(request):
            stored = [task.target for task in _entries(request).of(TaskEntry)]
            if device := absent_device(config, stored):
                return device
        raise


def _only_compiles(request: Request) -> bool:
    return request.limits.max_trials == 0 and request.rpc is None


def _entries(request: Request) -> log.Entries:
    folder = request.work_dir
    is_path = isinstance(folder, str | os.PathLike) and str(folder)
    return log.read(typed_path(folder)) if folder and is_path else log.Entries()
