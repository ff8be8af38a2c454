"""From a target as it was typed to devices that are known to run it. Nothing is searched before."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harl.build.cuda import require_nvcc
from harl.build.pass_context import Passes
from harl.build.workers import ForkServer, Worker, WorkerError
from harl.core.errors import HarlError
from harl.core.limits import require_count
from harl.measure import neighbour
from harl.measure.device_runner import DeviceRunner
from harl.measure.fleet import Fleet, ThisMachine
from harl.measure.local_worker import LocalWorker
from harl.measure.rpc.boards import Boards
from harl.measure.rpc.visits import Say, detect_boards
from harl.measure.settings import TIMEOUTS
from harl.measure.timing_worker import Setup
from harl.runtime import pool
from harl.runtime.cpu import architecture, require_architecture
from harl.runtime.threads import claim_threads
from harl.runtime.toolchain import own_compiler
from harl.targets.boards import linker_for
from harl.targets.cpu import local_target, parsed_target, require_kind, tidied
from harl.targets.cuda import cuda_target, gpu_unfit
from harl.targets.device import DeviceSpec
from harl.targets.device_info import GpuInfo, LocalGpu
from harl.targets.rpc import Rpc
from harl.targets.text import TargetConfig, allows_tf32, host_triple


def device_for(
    config: TargetConfig, rpc: Rpc | None, server: ForkServer, say: Say, deadline: float = math.inf
) -> DeviceSpec:
    """If every board is busy, it waits until the `deadline`, and says so."""
    require_kind(config)
    require_count("The target's num-cores", config.get("num-cores"))
    require_count("The GPU's index", config.get("gpu"))
    own_compiler()
    Passes.current()
    gpu = int(config.get("gpu", 0)) if config["kind"] == "cuda" else None
    if rpc is not None:
        device = detect_boards(config, gpu, rpc, server, say, deadline)
    elif gpu is not None:
        device = _local_gpu(config, gpu, server)
    else:
        device = DeviceSpec(local_target(config, claim_threads(config.get("num-cores"))))
    if device.gpu_info is not None:
        require_nvcc(str(device.target.attrs["arch"]), device.gpu_info.driver)
    return device


def absent_device(config: TargetConfig, stored: Sequence[TargetConfig]) -> DeviceSpec | None:
    """For compiling alone. None unless the target, with the `stored` ones, says which it is."""
    gpu = config["kind"] == "cuda"
    typed = {k: v for k, v in tidied(config).items() if not gpu or k in ("kind", "arch")}
    if not typed.keys() & ({"arch"} if gpu else {"mtriple", "mcpu"}):
        return None
    fitting = [each for each in stored if typed.items() <= each.items()]
    fitting = [each for each in fitting if allows_tf32(each) == allows_tf32(config)]
    if triple := host_triple(config) if gpu else None:
        fitting = [x for x in fitting if architecture(host_triple(x)) == architecture(triple)]
    if fitting and all(each == fitting[0] for each in fitting):
        target = parsed_target(fitting[0])
    elif gpu:
        target = cuda_target(
            config, None, None if architecture(triple) == architecture(None) else triple
        )
    elif {"mcpu", "num-cores"} <= typed.keys():
        target = parsed_target(typed)
    else:
        return None
    if gpu:
        require_nvcc(str(target.attrs["arch"]))
    return DeviceSpec(target, linker_for(target), 0 if gpu else None, at_hand=False)


def fleet_for(server: ForkServer, device: DeviceSpec, setup: Setup, say: Say) -> Fleet:
    kind = "cpu" if device.gpu is None else "cuda"
    setup = replace(setup, kind=kind, index=device.gpu or 0, cold_bytes=device.cold_bytes)
    setup = replace(setup, pool=pool.built(device.linker) if device.own_pool else b"")
    if device.rpc is None:
        if device.own_pool and device.threads > 1:
            setup = replace(setup, neighbour=neighbour.built(device.threads))
        return ThisMachine(DeviceRunner(server, setup, LocalWorker))
    timeout_s = setup.first_timeout_s and TIMEOUTS.board_slowdown * setup.first_timeout_s
    return Boards(server, device, replace(setup, first_timeout_s=timeout_s), say)


def _local_gpu(config: TargetConfig, index: int, server: ForkServer) -> DeviceSpec:
    require_architecture(host_triple(config))
    worker = Worker(server, LocalGpu)
    try:
        gpu = worker.call(3 * TIMEOUTS.cuda_start_s, LocalGpu.info, index)
    except WorkerError as error:
        raise HarlError(f"CUDA doesn't start on this machine: {error}") from None
    finally:
        worker.stop()
    if not isinstance(gpu, GpuInfo):
        raise HarlError(
            f"TVM finds no CUDA GPU on this machine. {gpu} To measure on another machine's GPU, "
            "add --rpc HOST:PORT --key KEY, or rpc=harl.Rpc(...)."
        )
    target = cuda_target(config, gpu)
    if unfit := gpu_unfit(str(target.attrs["arch"]), gpu):
        raise HarlError(f"This machine can't run that target: {unfit}. Type just cuda.")
    return DeviceSpec(target, gpu=index, gpu_info=gpu)
