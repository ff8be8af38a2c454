"""A built kernel is right on any argument, or refuses it with the cause."""

import importlib.util

import numpy as np
import pytest
import torch
import tvm
from tvm import te, tirx, topi

import harl
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import QUICK
from harl.targets.hardware import hardware_of
from harl.tir.entry_checks import with_entry_checks
from harl.tir.operator import operator_of
from tests.helpers import this_machine, tune

pytestmark = pytest.mark.usefixtures("shared_server")


def script_of(result):
    spec = importlib.util.spec_from_file_location("kernel", result.export("kernel.py"))
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    return script


def shifted(*shape):
    return torch.randn(int(np.prod(shape)) + 1)[1:].view(shape)


@pytest.mark.parametrize("name", ["gemm:32x128x96", "gemm:20..32x128x96"])
def test_slices_that_are_not_aligned_give_the_right_product_in_each_form(name):
    result = tune(name, max_trials=0)
    library = tvm.runtime.load_module(str(result.export("kernel.so")))
    for built in (result.build(), library, script_of(result).build()):
        a, b, out = shifted(32, 96), shifted(96, 128), shifted(32, 128)
        built["main"](a, b, out)
        torch.testing.assert_close(out, a @ b, atol=1e-4, rtol=1e-4)
        with pytest.raises(ValueError, match="strides"):
            built["main"](a, shifted(128, 96).T, out)
        with pytest.raises(ValueError, match="B and C overlap"):
            built["main"](a, b, b[3:35])


def test_a_stock_schedule_and_its_script_take_such_slices_too():
    result = tune("softmax:16x64", max_trials=0)
    for built in (result.build(), script_of(result).build()):
        built["main"](x := shifted(16, 64), out := shifted(16, 64))
        torch.testing.assert_close(out, x.softmax(1))


def test_a_gpus_kernel_refuses_them():
    """The check is host code, so a CPU can run it."""
    mod = operator_of("gemm:4x8x8").mod
    kernel = tirx.build(with_entry_checks(mod, mod, on_gpu=True), "llvm")["main"]
    with pytest.raises(ValueError, match="B is not aligned to 32 bytes"):
        kernel(torch.ones(4, 8), shifted(8, 8), torch.ones(4, 8))


def test_an_index_outside_its_table_and_a_zero_divisor_are_refused():
    table = te.placeholder((6, 16), name="table")
    ids, places, counts = (te.placeholder((5,), "int64", name) for name in ("ids", "places", "n"))
    narrow = topi.cast(ids, "int32")
    rows = te.compute(
        (5, 16), lambda i, j: tirx.if_then_else(ids[i] >= 0, table[places[narrow[i]], j], 0.0)
    )
    shares = topi.floor_divide(ids, counts)
    kernel = tune([table, ids, places, counts, rows, shares], max_trials=0).build()["main"]
    data, ones = torch.randn(6, 16), [1] * 5

    def called(*integers):
        outputs = torch.empty(5, 16), torch.empty(5, dtype=torch.int64)
        kernel(data, *map(torch.tensor, integers), *outputs)
        return outputs[0]

    picked = called([4, 0, -7, 1, 1], [5, 2, 10**9, 10**9, 0], ones)
    torch.testing.assert_close(
        picked, data[[0, 5, 0, 2, 2]] * torch.tensor([[1], [1], [0], [1], [1]])
    )
    for integers, cause in [
        (([0, 0, 0, 0, 10**9], ones, ones), "index into places"),
        ((ones, [0, 6, 0, 0, 0], ones), "index into table"),
        ((ones, [0, -1, 0, 0, 0], ones), "index into table"),
        ((ones, ones, [1, 1, 0, 1, 1]), "divisor is zero"),
        (([-(2**63)] * 5, ones, [-1] * 5), "overflows int64"),
    ]:
        with pytest.raises(ValueError, match=cause):
            called(*integers)


def test_so_are_those_that_the_kernel_finds_on_its_way():
    data, places = te.placeholder((4, 8), name="data"), te.placeholder((4, 8), "int32", "places")
    outputs = topi.scatter_elements(data, places, data, 1), topi.divide(24, topi.sum(places, 1))
    x, order = torch.randn(4, 8), torch.arange(8, dtype=torch.int32).flip(0).repeat(4, 1)
    result = tune([data, places, *outputs], max_trials=0, inputs=[x, order])
    for built in (result.build(), script_of(result).build()):
        built["main"](x, order, flipped := torch.empty(4, 8), shares := torch.empty(4).int())
        assert torch.equal(flipped, x.flip(1))
        assert shares.tolist() == [0] * 4
        for bad, cause in [(order * 10**6, "index into"), (order * 0, "divisor is zero")]:
            with pytest.raises((ValueError, RuntimeError), match=cause):
                built["main"](x, bad, flipped, shares)


def test_a_scatter_that_tests_its_index_is_generated_and_drops_what_is_outside():
    keys, (b, i) = te.placeholder((6,), "int64", "keys"), (tirx.Var(x, "int32") for x in "bi")

    def counted(inputs, outputs):
        key, (counts,) = inputs[0][i], outputs
        added = tirx.BufferStore(counts, counts[key] + 1, [key])
        inside = tirx.IfThenElse(tirx.all(key >= 0, key < 4), added, None)
        loops = (b, 4, tirx.BufferStore(counts, tirx.const(0), [b])), (i, 6, inside)
        return tirx.SeqStmt([tirx.For(v, 0, n, tirx.ForKind.SERIAL, x) for v, n, x in loops])

    mod = operator_of([keys, te.extern((4,), [keys], counted, "counts", "int32")]).mod
    generated = first_choice(mod, hardware_of(this_machine()), QUICK).mod
    kernel = tirx.build(with_entry_checks(generated, mod, on_gpu=False), this_machine())["main"]
    kernel(torch.tensor([3, -1, 4, 2**32 + 1, 3, 0]), out := torch.empty(4).int())
    assert out.tolist() == [1, 0, 0, 2]


def test_sparse_rows_are_tuned_on_valid_examples_only():
    x, starts = te.placeholder((9, 4), name="x"), te.placeholder((5,), "int32", "starts")

    def element(i, j):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(x[k, j], k)

    state, rows = te.placeholder((4, 4)), te.compute((4, 4), element, "rows")
    step = te.compute((4, 4), lambda t, j: state[t - 1, j] * 0.5 + rows[t, j])
    workload = [x, starts, te.scan(te.compute((1, 4), lambda t, j: rows[t, j]), step, state)]
    data, valid, beyond = (
        torch.randn(9, 4),
        *torch.tensor([[0, 2, 2, 6, 9], [0, 2, 2, 6, 10]]).int(),
    )
    with pytest.raises(harl.HarlError, match="values of starts decide"):
        tune(workload, max_trials=0)
    with pytest.raises(harl.HarlError, match=r"index into x .* starts holds values from 0 to 10"):
        tune(workload, max_trials=0, inputs=[data, beyond])

    kernel = tune(workload, max_trials=0, inputs=[data, valid]).build()["main"]
    kernel(data, valid, out := torch.full((4, 4), 7.0))
    decays = (0.5 ** (torch.arange(4)[:, None] - torch.arange(4))).tril()
    sums = torch.stack([each.sum(0) for each in data.split([2, 0, 4, 3])])
    torch.testing.assert_close(out, decays @ sums)
    with pytest.raises(ValueError, match="index into x"):
        kernel(data, beyond, out)
