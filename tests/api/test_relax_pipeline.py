"""The calls of TVM's end-to-end tutorial, with `harl.relax_pipeline` as the pass."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program
from tvm.target import codegen

import harl
from harl.driver.task import Task
from tests.helpers import log_entries

TARGET = tvm.target.Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu(), "num-cores": 2})


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8)
        self.head = torch.nn.Linear(8, 10)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.head(torch.relu(self.norm(self.conv(x)) + x).mean((2, 3))).tanh()


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model, x = Residual().eval(), torch.randn(2, 8, 16, 16)
    with torch.no_grad():
        mod = from_exported_program(torch.export.export(model, (x,)), keep_params_as_input=True)
        return *relax.frontend.detach_params(mod), tvm.runtime.tensor(x.numpy()), model(x).numpy()


def machine(mod, target=TARGET):
    return relax.VirtualMachine(tvm.compile(mod, target=target), tvm.cpu())


def test_the_tutorials_calls_stand_and_a_later_run_applies_the_trials(exported):
    mod, params, x, expected = exported
    options = {"target": TARGET, "work_dir": "logs", "max_trials_per_task": 16}
    with pytest.warns(UserWarning, match="weights of main are inputs"):
        tuned = harl.relax_pipeline(**options, total_trials=4)(mod)
    assert len(log_entries("logs", "trial")) == 4
    assert [p.name for p in tuned["main"].params] == [p.name for p in mod["main"].params]
    assert tuned["main"].attrs["num_input"] == 1
    output = machine(tuned)["main"](x, *params["main"])[0]
    np.testing.assert_allclose(output.numpy(), expected, atol=1e-5)

    again = harl.relax_pipeline(**options, total_trials=4, verbose=False)(mod)
    assert len(log_entries("logs", "trial")) == 4
    tvm.ir.assert_structural_equal(again, tuned, map_free_vars=True)


def test_given_weights_are_packed_and_compiled_in(exported):
    mod, params, x, expected = exported
    tuned = harl.relax_pipeline(TARGET, max_trials=0, params=params, verbose=False)(mod)
    kernels = [f for f in tuned.functions.values() if isinstance(f, tvm.tirx.PrimFunc)]
    assert 0 < len(kernels) <= 4
    np.testing.assert_allclose(machine(tuned)["main"](x)[0].numpy(), expected, atol=1e-5)
    with pytest.raises(harl.HarlError, match=r"main has \d+ weights, and params has 1 "):
        harl.relax_pipeline(TARGET, params={"main": params["main"][:1]})(mod)
    with pytest.raises(harl.HarlError, match="'other', which the module doesn't have"):
        harl.relax_pipeline(TARGET, params={"other": []})(mod)


def two_functions():
    builder, weights = relax.BlockBuilder(), relax.const(np.eye(64, dtype="float32") * 2)
    for name, shape in (("encode", (32, 64)), ("decode", (48, 64))):
        x = relax.Var("x", relax.TensorType(shape, "float32"))
        with builder.function(name, [x]):
            y = builder.emit(relax.op.matmul(x, weights))
            nested = relax.Tuple([y, relax.Tuple([relax.op.exp(y), x])])
            builder.emit_func_output(nested if name == "encode" else y)
    return builder.get()


def test_each_public_function_is_tuned_and_keeps_its_results_nesting_on_a_generic_cpu():
    generic = tvm.target.Target("llvm")
    passes = [harl.relax_pipeline(generic, max_trials=0, verbose=False)]
    with pytest.warns(UserWarning, match='names no CPU.*add "mcpu"'):
        tuned = tvm.transform.Sequential(passes)(two_functions())
    x = np.random.default_rng(0).standard_normal((48, 64), "float32")
    built = machine(tuned, generic)
    y, (z, same) = built["encode"](tvm.runtime.tensor(x[:32]))
    np.testing.assert_array_equal([y.numpy(), 2 * same.numpy()], [2 * x[:32]] * 2)
    np.testing.assert_allclose(z.numpy(), np.exp(2 * x[:32]), rtol=1e-5)
    np.testing.assert_array_equal(built["decode"](tvm.runtime.tensor(x)).numpy(), 2 * x)


@pytest.mark.slow
def test_the_functions_share_the_trials_and_never_pass_the_limit():
    harl.relax_pipeline(TARGET, max_trials=3, work_dir="logs", verbose=False)(two_functions())
    assert len(log_entries("logs", "trial")) == 3
    with pytest.raises(harl.HarlError, match="has 2 functions"):
        harl.relax_pipeline(TARGET, max_trials=1)(two_functions())


@pytest.mark.filterwarnings("ignore:.*(holds no trial|stays unscheduled)")
def test_a_task_with_no_record_is_an_error(monkeypatch):
    with pytest.raises(harl.HarlError, match="holds no trial for 1 heavy subgraph"):
        harl.relax_pipeline(TARGET, max_trials=0, work_dir="empty")(two_functions())
    monkeypatch.setattr(Task, "untimed", lambda *_, **__: None)
    with pytest.raises(harl.HarlError, match=r"subgraph matmul.* has no schedule"):
        harl.relax_pipeline(TARGET, max_trials=0)(two_functions())


def test_a_refusal_of_the_importer_comes_through_tvm_as_harls_error():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.unique(x)))
    with pytest.raises(harl.HarlError, match="unique"):
        harl.relax_pipeline(TARGET, max_trials=0)(builder.get())
