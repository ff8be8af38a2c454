"""Networks as the tutorial for x86 tunes them, under its default layout rewrite."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import auto_scheduler, relay

import harl
from harl.search_policies.ansor import expansion
from tests.search_policies.ansor.support import CPU, options, plan_lines, records, written

APPLYING = """
import numpy as np, tvm
from tvm import auto_scheduler, relay
from tvm.contrib import graph_executor

def output(mod, log, target):
    config = {"relay.backend.use_auto_scheduler": log is not None}
    with auto_scheduler.ApplyHistoryBest(log or []), tvm.transform.PassContext(3, config=config):
        library = relay.build(mod, target)
    module = graph_executor.GraphModule(library["default"](tvm.cpu()))
    module.run(x=np.random.default_rng(0).standard_normal(module.get_input(0).shape).astype("f"))
    return module.get_output(0).numpy()
"""
exec(APPLYING, _names := {})
output = _names["output"]


def transformer(weight):
    x = relay.var("x", shape=(2, 8, 32))
    query = relay.nn.dense(relay.reshape(x, (16, 32)), weight(32, 32)) + weight(32)
    shares = relay.nn.softmax(relay.nn.batch_matmul(relay.reshape(query, (2, 8, 32)), x))
    return x, relay.nn.batch_matmul(shares, x, transpose_b=False) + x


def one_head(weight):
    x = relay.var("x", shape=(1, 8, 16))
    return x, relay.nn.batch_matmul(x, weight(1, 24, 16))


def cnn(weight):
    x = y = relay.var("x", shape=(1, 8, 8, 8))
    for size, channels, filters in ((3, 8, 32), (1, 32, 7)):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        y = relay.nn.conv2d(y, weight(size, size, channels, filters), padding=size // 2, **layouts)
        y = relay.nn.relu(y + weight(filters))
    return x, y


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("make", [transformer, one_head, cnn])
def test_a_networks_plans_are_right_and_so_are_their_fallbacks_without_harl(make, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = make(lambda *shape: relay.const(rng.standard_normal(shape).astype("f") / 4))
    mod = tvm.IRModule.from_expr(relay.Function([x], y))
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], {}, CPU)
    scheduler = auto_scheduler.TaskScheduler(tasks, weights, "", "round-robin", callbacks=[])
    scheduler.tune(options(2 * len(tasks), verbose=0), harl.HarlPolicy.for_tasks(tasks, seed=1))
    assert [result.error_no for _, result in records()] == [0] * 2 * len(tasks)
    assert any('\\"panel\\":0' not in line for line in plan_lines()) == (make is cnn)

    expanded, scheduled = [], expansion.scheduled
    monkeypatch.setattr(expansion, "scheduled", lambda *x: expanded.append(x) or scheduled(*x))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HARL")
        ours = output(mod, written(plan_lines()), CPU)
    assert len(expanded) >= len(tasks)
    np.testing.assert_allclose(ours, expected := output(mod, None, CPU), rtol=1e-3, atol=1e-4)

    Path("mod.json").write_text(tvm.ir.save_json(mod))
    call = f"output(tvm.ir.load_json(open('mod.json').read()), 'other.json', {CPU!r})"
    script = f"{APPLYING}np.save('stock', {call}); import sys; assert 'harl' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(np.load("stock.npy"), expected, rtol=1e-3, atol=1e-4)
