"""CUDA without a GPU: real cubins, and TVM's real CUDA runtime on a mock of NVIDIA's driver."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from tvm import s_tir

import harl
from benchmarks.cuda.bundle import write_bundle
from benchmarks.cuda.proposals import compile_all, harl_batch
from benchmarks.rack import Rack
from harl.build import cuda as cubin
from harl.build.workers import ForkServer
from harl.measure.devices import device_for
from harl.search_policies.meta_schedule.spaces import plain_sketches, sketches_for
from harl.targets.cpu import expanded
from harl.targets.cuda import cuda_target, gpu_unfit
from harl.targets.device_info import GpuInfo
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from tests.helpers import log_entries, proposed

GEMM = "gemm:32x32x32"
RUNTIME = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
needs_nvcc = pytest.mark.skipif(not cubin.find_nvcc(), reason="needs nvcc")


def target_of(typed):
    return cuda_target(expanded(typed), None)


def errors(server, mods, target):
    paths = [server.new_path(".so") for _ in mods]
    return [
        built.failure and built.failure.reason for built in compile_all(server, mods, target, paths)
    ]


@pytest.fixture
def mock_gpu(tmp_path_factory, monkeypatch):
    """For the processes that start from now on. What the mock leaves out does nothing."""
    if not RUNTIME.exists():
        pytest.skip("this TVM has no CUDA runtime")
    folder, source = tmp_path_factory.mktemp("cuda"), Path(__file__).with_name("mock_cuda.c")
    needed = subprocess.check_output(["nm", "-Du", RUNTIME], text=True)
    cudart = re.search(r"libcudart\.so\.\d+", needed)[0]
    rest = [n for n in re.findall(r" (cu\w+)", needed) if f"{n}(" not in source.read_text()]
    (folder / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in rest))
    (folder / "versions").write_text(f"{cudart} {{ global: *; }};")
    options = ["-shared", "-fPIC", "-w", f"-Wl,--version-script=versions,-soname={cudart}"]
    subprocess.run(["gcc", *options, source, "rest.c", "-o", cudart], cwd=folder, check=True)
    (folder / "libcuda.so.1").symlink_to(cudart)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setenv("MOCK_FAULT", str(Path("fault").absolute()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@needs_nvcc
@pytest.mark.parametrize(
    ("workload", "typed"),
    [
        ("gemm:384x640x256", "nvidia/nvidia-t4"),
        ("conv2d:14x14x16x32", "cuda -arch=sm_90"),
        ("softmax:96x384", "cuda -arch=sm_90"),
    ],
)
def test_the_engines_vectors_stay_within_the_limits_and_give_cubins(server, workload, typed):
    batch = harl_batch(operator_of(workload).mod, target := target_of(typed), 10)
    assert batch.refused <= 1
    # Well within the limits, nvcc now and then spills a few bytes to fit in one more block.
    found = errors(server, batch.mods[:2], target)
    assert None in found
    assert all("spills" in error for error in found if error)


@needs_nvcc
def test_float16_gets_tensor_cores_and_a_rule_that_raises_costs_only_its_sketches(server):
    target = target_of("cuda -arch=sm_80")
    square, row = (operator_of(f"dense:{m}x256x256,dtype=float16").mod for m in (256, 1))
    names = [s.description.name for s in sketches_for(square, target, hardware_of(target))]
    assert {"tensorize" in name for name in names} == {True, False}
    wmma = [mod for mod in proposed(square, target, 8) if "tvm_mma_sync" in mod.script()]
    assert errors(server, [wmma[0], *proposed(row, target, 1)], target) == [None] * 2


@needs_nvcc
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
def test_a_local_gpu_is_chosen_detected_and_outlives_a_fault(mock_gpu):
    Path("fault").touch()
    result = harl.tune(GEMM, "cuda:1", max_trials=2, work_dir="work", verbose=False)
    assert result.target.attrs["arch"] == "sm_90"
    assert "ILLEGAL_ADDRESS" in result.trials[0].error
    assert log_entries("work", "task")[0]["conditions"]["gpu"]
    assert [trial["check"] for trial in log_entries("work", "trial")] == [None, "right"]
    assert "__global__" in result.build().imports[0].inspect_source("cuda")


@needs_nvcc
def test_a_remote_gpu_is_detected_and_outlives_a_fault(mock_gpu, monkeypatch):
    with contextlib.closing(ForkServer()) as server:
        rack = Rack(server)
        board = rack.add()
        monkeypatch.delenv("LD_LIBRARY_PATH")
        Path("fault").touch()
        result = harl.tune(GEMM, "cuda", rpc=rack.rpc, max_trials=2, work_dir="work", verbose=False)
    assert [(t.device, t.error is None) for t in result.trials] == [
        (board.name, right) for right in (False, True)
    ]
    stored = harl.tune(GEMM, "cuda -arch=sm_86", max_trials=0, work_dir="work", verbose=False)
    assert stored.latency_s == result.latency_s


@needs_nvcc
def test_visible_devices_hold_and_what_is_missing_is_named(mock_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with contextlib.closing(ForkServer()) as server:

        def device(typed):
            return device_for(expanded(typed), None, server, print)

        assert device("cuda").target.attrs["arch"] == "sm_90"
        assert device("cuda").hardware.gpu.multiprocessors == 20
        for typed, message in [
            ("cuda:1", "no CUDA GPU number 1 .*CUDA_VISIBLE_DEVICES is '1'.*--rpc"),
            ("nvidia/nvidia-t4", "is sm_90 and can't run code for sm_75"),
            ("cuda -arch=86", "Type it as 'cuda -arch=sm_86'"),
        ]:
            with pytest.raises(harl.HarlError, match=message):
                device(typed)
        with pytest.raises(harl.HarlError, match="can't compile for sm_20"):
            cubin.require_nvcc("sm_20")
        monkeypatch.setattr(cubin, "find_nvcc", lambda: None)
        with pytest.raises(harl.HarlError, match="No nvcc was found"):
            device("cuda")


@needs_nvcc
def test_a_bundle_checks_and_times_itself_without_tvm(server, mock_gpu):
    write_bundle(server, Path("bundle"), "sm_86", {GEMM: {"HARL": harl_batch}}, 2)
    assert sum(path.stat().st_size for path in Path("bundle").iterdir()) < 50e6
    for name in ("tvm", "tvm_ffi", "torch", "harl"):
        Path("bundle", f"{name}.py").write_text("raise ImportError")
    Path("fault").touch()
    done = subprocess.run([sys.executable, "bundle/run.py"], capture_output=True, text=True)
    assert re.search(r"FAILED: .*ILLEGAL_ADDRESS.*1 of 2 right, best", done.stdout, re.DOTALL), done
    assert done.returncode == 1


@pytest.mark.skipif(tvm.cuda().exist, reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_and_no_rpc_is_refused(shared_server):
    with pytest.raises(harl.HarlError, match=r"no CUDA GPU on this machine.*--rpc"):
        harl.tune(GEMM, "cuda")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("arch", "found", "runs"),
    [
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_86", "sm_90", False),
        ("sm_90a", "sm_90", True),
    ],
)
def test_a_cubin_runs_on_later_gpus_of_its_generation(arch, found, runs):
    assert (gpu_unfit(arch, GpuInfo("", found, 1024, 49152, 32, 1)) is None) == runs
