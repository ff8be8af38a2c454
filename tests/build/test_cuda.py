"""CUDA without a GPU: real cubins, and TVM's real CUDA runtime on the emulator."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.cuda.checks import doing
from benchmarks.cuda.proposals import compile_all, harl_batch, source_of, uses_tensor_cores
from harl.build import cuda as cubin
from harl.build.workers import ForkServer
from harl.cli.doctor import examine
from harl.core.trial import recorded_latency_s
from harl.measure.devices import device_for
from harl.runtime.library import machine_of
from harl.search_policies.meta_schedule.spaces import plain_sketches, sketches_for
from harl.targets.cpu import expanded
from harl.targets.cuda import cuda_target, gpu_unfit
from harl.targets.device import DeviceSpec
from harl.targets.device_info import GpuInfo
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from tests.helpers import ENVIRONMENT, log_entries, proposed, sabotage
from tests.rack import Rack

GEMM = "gemm:32x32x32"
needs_nvcc = pytest.mark.skipif(not cubin.find_nvcc(), reason="needs nvcc")


def target_of(typed):
    return cuda_target(expanded(typed), None)


def errors(server, mods, target):
    paths = [server.new_path(".so") for _ in mods]
    return [
        built.failure and built.failure.reason for built in compile_all(server, mods, target, paths)
    ]


@needs_nvcc
@pytest.mark.parametrize(
    ("workload", "typed"),
    [
        ("gemm:384x640x256", "nvidia/nvidia-t4"),
        ("conv2d:14x14x16x32", "cuda -arch=sm_90"),
        ("softmax:96x384", "cuda -arch=sm_90"),
    ],
)
@pytest.mark.usefixtures("stock_only")
@pytest.mark.slow(after=1)
def test_the_engines_vectors_stay_within_the_limits_and_give_cubins(server, workload, typed):
    batch = harl_batch(operator_of(workload).mod, target := target_of(typed), 10)
    assert batch.refused <= 1
    # Well within the limits, nvcc now and then spills a few bytes to fit in one more block.
    found = errors(server, batch.mods[:2], target)
    assert None in found
    assert all("spills" in error for error in found if error)


@needs_nvcc
@pytest.mark.usefixtures("stock_only")
@pytest.mark.slow
def test_float16_gets_tensor_cores_and_a_rule_that_raises_costs_only_its_sketches(server):
    target = target_of("cuda -arch=sm_80")
    square, row = (operator_of(f"dense:{m}x256x256,dtype=float16").mod for m in (256, 1))
    names = [s.description.name for s in sketches_for(square, target, hardware_of(target))]
    assert {"tensorize" in name for name in names} == {True, False}
    wmma = [mod for mod in proposed(square, target, 8) if "tvm_mma_sync" in mod.script()]
    assert errors(server, [wmma[0], *proposed(row, target, 1)], target) == [None] * 2


@needs_nvcc
@pytest.mark.usefixtures("stock_only")
def test_sizes_that_no_block_of_threads_divides_still_get_a_kernel(server):
    mod, target = operator_of("gemm:1031x1033x8").mod, target_of("cuda -arch=sm_86")
    assert proposed(mod, target, 1) == []
    (sketch,) = plain_sketches(mod, target, hardware_of(target))
    assert errors(
        server, [sketch.realise(sketch.description.outermost()).candidate.mod], target
    ) == [None]


@needs_nvcc
def test_a_kernel_that_spills_fails_to_build(server):
    schedule = s_tir.Schedule(operator_of("gemm:1024x96x64").mod)
    block = schedule.get_sblock("C")
    i, j, k = schedule.get_loops(block)
    schedule.reorder(k, j)
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), i)
    schedule.bind(i, "threadIdx.x")
    schedule.annotate(i, "pragma_auto_unroll_max_step", 128)
    schedule.decompose_reduction(block, k)
    assert "spills" in errors(server, [schedule.mod], target_of("cuda -arch=sm_90"))[0]


@needs_nvcc
@pytest.mark.parametrize(
    ("workload", "typed"),
    [
        ("gemm:509x521x523,dtype=float16", "cuda -arch=sm_75"),
        ("conv2d:14x14x64x64,dtype=bfloat16", "cuda -arch=sm_87"),
        ("dense:512x512x512", "cuda -arch=sm_90 -tf32"),
    ],
)
@pytest.mark.slow(after=1)
def test_the_first_choice_uses_tensor_cores_and_does_not_spill(workload, typed):
    (mod,) = proposed(operator_of(workload).mod, target := target_of(typed), 1)
    assert uses_tensor_cores(cubin.compile_cubin(source_of(mod, target), target.attrs["arch"]))


def faulting():
    return doing(GEMM, "out[32 * 32] = 0;")


def test_a_local_gpu_is_chosen_detected_and_outlives_a_fault(emulated_gpus, monkeypatch):
    emulated_gpus(86, 90)
    sabotage(monkeypatch, [faulting()])
    result = harl.tune(GEMM, "cuda:1", max_trials=2, work_dir="work", verbose=False)
    assert result.target.attrs["arch"] == "sm_90"
    assert "a write past the edge" in result.trials[0].error
    assert log_entries("work", "task")[0]["conditions"]["gpu"]
    assert [trial["check"] for trial in log_entries("work", "trial")] == [None, "right"]
    assert "__global__" in result.build().imports[0].inspect_source("cuda")


@pytest.mark.slow
def test_a_remote_gpu_is_detected_and_outlives_a_fault(emulated_gpus, monkeypatch):
    emulated_gpus(86)
    sabotage(monkeypatch, [faulting()])
    with contextlib.closing(ForkServer()) as server:
        rack = Rack(server)
        board = rack.add()
        monkeypatch.delenv("LD_LIBRARY_PATH")
        options = {"work_dir": "work", "verbose": False}
        result = harl.tune(GEMM, "cuda -tf32", rpc=rack.rpc, max_trials=2, **options)
        with pytest.raises(harl.HarlError, match="is sm_86 and can't run code for sm_90"):
            device_for(expanded("cuda -arch=sm_90"), rack.rpc, server, print)
        assert device_for(expanded("cuda"), rack.rpc, server, print).gpu_info.driver == 99000
        assert {(t.device, t.error is None) for t in result.trials} == {
            (board.name, right) for right in (False, True)
        }
        stored = harl.tune(GEMM, "cuda -arch=sm_86 -tf32", max_trials=0, **options)
        assert stored.latency_s == result.latency_s
        # A winner that may round to TF32 serves no target that doesn't allow that.
        assert harl.tune(GEMM, "cuda -arch=sm_86", max_trials=0, **options).latency_s is None
        assert harl.tune(GEMM, max_trials=0, **options).latency_s == result.latency_s


@pytest.mark.slow
def test_a_network_is_tuned_exported_and_replayed_as_a_graph_on_any_stream(emulated_gpus):
    emulated_gpus(87)
    script = (
        "from benchmarks.cuda import checks; from harl.sizes.settings import RANGES\n"
        "checks.network(0); vars(RANGES).update(product_cells=2); checks.ranges(0)"
    )
    environment = {**os.environ, "PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_visible_devices_hold_and_what_is_missing_is_named(emulated_gpus, monkeypatch):
    emulated_gpus(86, 90)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with contextlib.closing(ForkServer()) as server:

        def device(typed):
            return device_for(expanded(typed), None, server, print)

        found = device("cuda")
        assert (found.target.attrs["arch"], found.hardware.gpu.multiprocessors) == ("sm_90", 20)
        for typed, message in [
            ("cuda:1", "no GPU number 1 .*CUDA_VISIBLE_DEVICES is '1'.*--rpc"),
            ("nvidia/nvidia-t4", "is sm_90 and can't run code for sm_75"),
            ("cuda -tf32=no", "tf32 is true or false, not 'no'"),
            ("cuda -arch=86", "Type it as 'cuda -arch=sm_86'"),
        ]:
            with pytest.raises(harl.HarlError, match=message):
                device(typed)
        monkeypatch.setattr(cubin, "find_nvcc", lambda: None)
        with pytest.raises(harl.HarlError, match=r"No nvcc was found.*\.\[cuda\]. in a clone"):
            device("cuda")


def test_a_driver_that_is_too_old_is_named(emulated_gpus, monkeypatch):
    emulated_gpus(90)
    monkeypatch.setenv("EMULATED_DRIVER", "12040")
    with pytest.raises(harl.HarlError, match=r"serves CUDA up to 12\.4, and this TVM needs 13"):
        harl.tune(GEMM, "cuda")
    with pytest.raises(harl.HarlError, match=r"up to 10\.2, and the compiler .*nvcc needs"):
        cubin.require_nvcc("sm_90", 10020)


@needs_nvcc
def test_an_architecture_that_nvcc_does_not_take_is_named():
    with pytest.raises(harl.HarlError, match=r"no longer compiles for sm_20.*sm_80.*an older"):
        cubin.require_nvcc("sm_20")
    with pytest.raises(harl.HarlError, match=r"does not compile for sm_990.*a newer"):
        cubin.require_nvcc("sm_990")


@needs_nvcc
def test_a_build_with_a_driver_gets_the_code_that_was_timed():
    source, name = 'extern "C" __global__ void f(float* x) { *x /= x[1]; }', cubin._CALLBACK
    stock = tvm.get_global_func(name)
    with cubin.our_compiler(target_of("cuda -arch=sm_86")):
        built = bytes(tvm.get_global_func(name)(source))
    assert built == cubin.compile_cubin(source, "sm_86").code
    assert tvm.get_global_func(name).same_as(stock)


@pytest.mark.parametrize(
    ("arch", "registers", "resident_kib", "dynamic_kib", "blocks"),
    [
        ("sm_52", 65536, 96, 48, 32),
        ("sm_53", 32768, 64, 48, 32),
        ("sm_62", 32768, 64, 48, 32),
        ("sm_72", 65536, 96, 96, 32),
        ("sm_75", 65536, 64, 64, 16),
        ("sm_87", 65536, 164, 163, 16),
        ("sm_90a", 65536, 228, 227, 32),
        ("sm_121", 65536, 100, 99, 24),
    ],
)
def test_the_limits_are_nvidias(arch, registers, resident_kib, dynamic_kib, blocks):
    gpu = hardware_of(target_of(f"cuda -arch={arch}")).gpu
    assert gpu.block_registers == registers
    shared = gpu.resident_shared_bytes / 1024, gpu.dynamic_shared_bytes / 1024
    assert (*shared, gpu.resident_blocks) == (resident_kib, dynamic_kib, blocks)


@needs_nvcc
@pytest.mark.skipif(tvm.cuda().exist, reason="needs a machine with no GPU")
def test_the_first_choice_is_compiled_with_no_gpu_and_for_a_tags_own_host(shared_server, capsys):
    result = harl.tune(GEMM, "cuda -arch=sm_86", max_trials=0)
    assert (result.latency_s, result.trials) == (None, [])
    assert "compiled, but not run" in capsys.readouterr().out
    source = tvm.tirx.build(result.schedule.mod, result.target).imports[0].inspect_source("cuda")
    assert cubin.compile_cubin(source, "sm_86").registers
    if shutil.which("aarch64-linux-gnu-gcc"):
        jetson = harl.tune("gemm:1..9x32x32", "nvidia/jetson-agx-orin-64gb", max_trials=0)
        assert machine_of(jetson.export("kernel.so").read_bytes()[:20]) == "aarch64"


@pytest.mark.skipif(tvm.cuda().exist, reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_and_no_rpc_is_refused(shared_server):
    with pytest.raises(harl.HarlError, match=r"no CUDA GPU on this machine.*driver.*--rpc"):
        harl.tune(GEMM, "cuda")
    assert [f.subject for f in examine("cuda", None) if f.verdict == "FAILED"] == ["driver"]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("arch", "found", "runs"),
    [
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_86", "sm_90", False),
        ("sm_90a", "sm_90", True),
        ("sm_80", "sm_87", False),
        ("sm_86", "sm_87", False),
        ("sm_87", "sm_89", False),
        ("sm_87", "sm_87", True),
    ],
)
def test_a_cubin_runs_on_later_gpus_of_its_generation(arch, found, runs):
    assert (gpu_unfit(arch, GpuInfo("", found, 1024, 49152, 32, 1)) is None) == runs


def test_a_target_for_an_earlier_gpu_gets_the_shared_memory_of_the_one_that_measures():
    info = GpuInfo("", "sm_86", 1024, 49152, 32, 68)
    device = DeviceSpec(target_of("cuda -arch=sm_80"), gpu=0, gpu_info=info)
    assert device.hardware.gpu.dynamic_shared_bytes == 99 * 1024


def test_harl_search_carries_a_plan_that_was_checked_and_timed_on_the_runners_board(
    emulated_gpus, monkeypatch
):
    emulated_gpus(86)
    mod, target = operator_of(GEMM).workload, target_of("cuda -arch=sm_86")
    with contextlib.closing(ForkServer()) as server:
        (rack := Rack(server)).add()
        monkeypatch.delenv("LD_LIBRARY_PATH")
        config = ms.runner.RPCConfig(rack.rpc.host, rack.rpc.port, rack.rpc.keys[0], 1, 60)
        runner = ms.runner.RPCRunner(config, ms.runner.EvaluatorConfig(1, 1, 0), max_workers=1)
        plugs = {"strategy": harl.HarlSearch(), "builder": harl.HarlBuilder(), "runner": runner}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "HarlSearch can't check|HARL's plan is not used")
            database = ms.tune_tir(mod, target, "work", 3, cost_model="random", **plugs)
            records = [x for x in database.get_all_tuning_records() if "harl.plan" in str(x.trace)]
            assert records
            assert all(recorded_latency_s(each.run_secs) for each in records)
            assert "harl_kernel" in source_of(records[0].as_measure_candidate().sch.mod, target)
