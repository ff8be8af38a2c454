import contextlib
import json
import os
import platform

import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st

from harl import HarlError
from harl.core.hardware import usable_cores
from harl.runtime.threads import claim_threads
from harl.targets.cpu import expanded, local_target, require_kind
from harl.targets.hardware import hardware_of

CPU = tvm.target.codegen.llvm_get_system_cpu()
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


def resolve(typed):
    require_kind(config := expanded(typed))
    return local_target(config, 2)


@pytest.mark.parametrize(
    "typed",
    [
        "llvm",
        "native",
        " LLVM ",
        "llvm -mcpu=native",
        f"llvm -mcpu={CPU}",
        f"llvm --mcpu {CPU} -num-cores 2",
        f"--mcpu={CPU}",
        json.dumps({"kind": "llvm", "mcpu": CPU}),
        {"kind": "llvm"},
        tvm.target.Target("llvm"),
        tvm.target.Target({"kind": "llvm", "mcpu": CPU}, host="llvm"),
    ],
    ids=str,
)
def test_each_spelling_of_this_machine_is_the_same_target(typed):
    assert str(resolve(typed)) == str(resolve(None))
    assert resolve(typed).attrs["mcpu"] == CPU


def test_a_tag_is_expanded():
    assert expanded("aws/cpu/c5.large")["mcpu"] == "skylake-avx512"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("lvm", "Did you mean 'llvm'"),
        (CPU, f"Did you mean 'llvm -mcpu={CPU}'"),
        (f"llvm -mcpu={CPU}x", "Unknown CPU.*Did you mean"),
        ("llvm -mtriple=riscv64-linux-gnu", "can't run code for riscv64"),
        ("llvm -colour=red", "colour"),
        ("llvm -num-cores=two", "whole number"),
        ("aws/cpu/c5.larg", "Did you mean 'aws/cpu/c5.large'"),
        ("vulkan", "not on 'vulkan'"),
        ('{"kind": ', "Can't read"),
        ("", "empty"),
        (3, "can't be a int"),
    ],
)
def test_a_bad_target_says_what_to_type(typed, message):
    with pytest.raises(HarlError, match=message):
        resolve(typed)


@on_x86
def test_a_cpu_that_this_machine_cannot_run_is_refused():
    with pytest.raises(HarlError, match=f"lacks .*xop.*-mcpu={CPU}|lacks .*fma4.*-mcpu={CPU}"):
        resolve("llvm -mcpu=bdver2")


@on_x86
@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "registers"),
    [("nehalem", 16, 16), ("znver3", 32, 16), ("skylake-avx512", 64, 32)],
)
def test_vectors_and_registers_follow_from_the_cpu(cpu, vector_bytes, registers):
    hardware = hardware_of(tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 4}))
    assert (hardware.cores, hardware.vector_bytes, hardware.registers) == (
        4,
        vector_bytes,
        registers,
    )


@given(st.text("lvm -=cpu'\"{}:,1/", max_size=20))
def test_any_text_gives_a_target_or_our_error(text):
    with contextlib.suppress(HarlError):
        assert resolve(text).kind.name == "llvm"


def test_the_thread_variable_is_set_only_where_it_is_unset(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    assert claim_threads(None) == usable_cores() == int(os.environ["TVM_NUM_THREADS"])
    monkeypatch.setenv("TVM_NUM_THREADS", "7")
    assert (claim_threads(None), claim_threads(1), claim_threads(9999)) == (7, 1, usable_cores())
    assert os.environ["TVM_NUM_THREADS"] == "7"
    monkeypatch.setenv("TVM_NUM_THREADS", "all")
    with pytest.raises(HarlError, match="TVM_NUM_THREADS is 'all'"):
        claim_threads(None)
