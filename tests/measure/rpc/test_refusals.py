"""What is wrong with a tracker, a key or a board is named before anything is stored."""

import platform
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

import harl
from harl.cli.doctor import examine
from harl.measure.rpc import tracker
from harl.measure.rpc.connection import Connection
from harl.measure.settings import BOARDS
from harl.targets.boards import Demands, board_target, board_triple, cross_compiler
from harl.targets.device_info import BoardInfo, Platform, cpu_flags
from harl.targets.rpc import parse_rpc
from tests.rack import HOST, KEY, free_port

PI = "processor\t: 0\nFeatures\t: fp asimd evtstrm crc32 asimddp cpuid\nCPU part\t: 0xd0b\n"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


def refused(message, rpc, target=None):
    with pytest.raises(harl.HarlError, match=message):
        harl.tune("gemm:16x16x16", target, rpc=rpc, verbose=False)
    assert list(Path().iterdir()) == []


def test_no_tracker_or_a_silent_one(shared_server, override):
    refused("No TVM RPC tracker answers.*refused.*rpc_tracker", harl.Rpc(HOST, free_port(), KEY))
    override(BOARDS, tracker_s=0.2)
    with socket.create_server((HOST, 0)) as silent:
        refused("No TVM RPC tracker.*timed out", harl.Rpc(HOST, silent.getsockname()[1], KEY))


def test_an_unknown_key_lists_the_known_ones(rack, override):
    override(BOARDS, key_s=0)
    refused("no board at all", rack.rpc)
    rack.add(key="rasp4"), rack.add(key="orin")
    wrong = harl.Rpc(HOST, rack.rpc.port, ["orin", "rasp5"])
    refused("key 'rasp5'. Did you mean 'rasp4'.*keys are orin, rasp4", wrong)
    verdicts = {finding.subject: finding.verdict for finding in examine(None, wrong)}
    assert list(verdicts.values()) == ["ok"] * 4 + ["FAILED", "skipped", "skipped"]
    assert verdicts["key"] == "FAILED"


@on_x86
def test_a_target_that_the_board_cannot_run(rack, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    board = rack.add()
    refused(f"{board.name} is x86_64.*aarch64", rack.rpc, "llvm -mtriple=aarch64-linux-gnu")
    refused(f"{board.name} can't run that target: it lacks .*xop", rack.rpc, "llvm -mcpu=bdver2")
    refused("Unknown CPU 'skylak'. Did you mean", rack.rpc, "llvm -mcpu=skylak")
    refused("has no CUDA GPU number 99", rack.rpc, "cuda:99")
    assert tracker.boards_by_key(rack.rpc) == {KEY: 1}


@on_x86
def test_a_missing_cross_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(harl.HarlError, match=r"apt install gcc-aarch64-linux-gnu.*TVM_NDK_CC"):
        cross_compiler(board_triple(None, Platform("aarch64", "linux"), "pi"))


@on_x86
def test_a_board_with_another_system_gets_its_own_triple_or_a_refusal(monkeypatch):
    def platform_with(files):
        def download(path):
            if path not in files:
                raise RuntimeError(path)
            return files[path]

        return Connection.platform(SimpleNamespace(remote=SimpleNamespace(download=download)))

    arm = b"\x7fELF".ljust(18, b"\0") + b"\xb7\0"
    assert board_triple(None, platform_with({"/bin/sh": arm}), "pi") == "aarch64-linux-gnu"
    phone = platform_with({"/bin/sh": arm, "/system/bin/sh": arm})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(harl.HarlError, match=r"aarch64-linux-android .*Android NDK"):
        cross_compiler(board_triple(None, phone, "phone"))
    with pytest.raises(harl.HarlError, match="runs Android"):
        board_triple("aarch64-linux-gnu", phone, "phone")
    with pytest.raises(harl.HarlError, match="Apple"):
        board_triple(None, platform_with({"/bin/sh": b"\xca\xfe\xba\xbe" * 5}), "mac")


def test_the_doctor_names_an_old_tvm_beside_a_new_xgboost(monkeypatch):
    monkeypatch.setattr("tvm.__version__", "0.11.1")
    assert re.search(r"tvm 0\.11\.1 and xgboost .* bad pair", next(examine(None, None)).text)


@on_x86
def test_an_arm_board_without_llvm_gets_a_target_from_its_flags():
    info = BoardInfo(threads=4, cpu=None, flags=cpu_flags(PI), gpu=None)
    target = board_target({"kind": "llvm"}, "aarch64-linux-gnu", info)
    assert (target.attrs["mcpu"], target.attrs["num-cores"]) == ("generic", 4)
    assert Demands.of(target) == Demands(4, frozenset({"asimd", "asimddp"}))
    newer = board_target({"kind": "llvm", "mcpu": "neoverse-v1"}, "aarch64-linux-gnu", info)
    assert "lacks asimdfhm, asimdhp" in Demands.of(newer).unmet(info)


@pytest.mark.parametrize(
    ("address", "keys", "message"),
    [
        ("host:9190", [], "go together"),
        (None, ["pi"], "go together"),
        ("host", ["pi"], "HOST:PORT"),
        ("host:99999", ["pi"], "port must be"),
        ("http://host:9190", ["pi"], "host must be"),
        ("host:9190", ["my pi"], "key must be"),
    ],
)
def test_a_bad_address_or_key_says_what_to_type(address, keys, message):
    with pytest.raises(harl.HarlError, match=message):
        parse_rpc(address, keys)


def test_each_spelling_of_an_address_is_the_same():
    assert parse_rpc(" [::1]:9190", ["pi", "pi"]) == harl.Rpc("::1", "9190", "pi")
    refused("must be harl.Rpc", ("host", 9190, "pi"))
