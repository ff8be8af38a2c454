"""What a network of a PyTorch model takes at a call, and what it refuses."""

import dataclasses
import io

import numpy as np
import pytest
import torch
import tvm
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim

import harl
from harl.graph.importers.dispatch import model_of
from harl.runtime.network import Network
from harl.runtime.signature import Signature
from tests.helpers import FIXTURES
from tests.models import Function


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor | None


torch.export.register_dataclass(Pair)


class Mixed(nn.Module):
    def forward(self, top, gain=None, Bottom=None, power=1, pair=None, *, shift, act=abs, **more):
        assert gain is None
        return act(top / Bottom) ** power + pair.first - 2 * shift + 3 * more["extra"]["a"][1]


def forms_of(net):
    return net, harl.load(net.export("a.so")), harl.load(net.export("b.so", standalone=True))


def test_a_network_is_called_as_forward_is_and_refuses_to_lose_a_derivative(tune):
    a, b, c, d, e = torch.arange(1.0, 21.0).reshape(5, 4)
    named = {"shift": d, "extra": {"a": [None, e]}}
    example = {**named, "pair": Pair(c, None), "power": 2, "Bottom": b, "top": a}
    wanted, tracked = Mixed()(**example), a.clone().requires_grad_()
    for net in forms_of(tune(Mixed().eval(), example)):
        torch.testing.assert_close(net(**example), wanted)
        torch.testing.assert_close(net(a, None, b, 2, Pair(c, None), **named), wanted)
        torch.testing.assert_close(net(a, Bottom=b, power=2, pair_first=c, **named), wanted)
        for change, message in [
            ({"gain": a}, "compiled for gain=None"),
            ({"Bottom": None}, "is a NoneType"),
            ({"power": 3}, "compiled for power=2"),
            ({"power": 2.0}, "compiled for power=2"),
            ({"pair": Pair(c, c)}, "pair.second=None"),
            ({"extra": {"a": [None, e, e]}}, "compiled for extra"),
            ({"act": torch.neg}, "compiled for act"),
            ({"other": a}, "inputs are top, gain=None, Bottom"),
            ({"top": tracked}, r"top requires a gradient.*torch\.no_grad"),
        ]:
            with pytest.raises(harl.HarlError, match=message):
                net(**example | change)
        torch.testing.assert_close(net(a, None, b, pair=Pair(c, None), **named), wanted)
        with pytest.raises(harl.HarlError, match=r"shift \(by name\)"):
            net(a, None, b, 2, Pair(c, None), d, extra=named["extra"])

        def call(top, net=net):
            return net(**example | {"top": top})

        with torch.no_grad():
            torch.testing.assert_close(call(tracked), wanted)
        with forward_ad.dual_level(), pytest.raises(harl.HarlError, match="tangent"):
            call(forward_ad.make_dual(a, a))
        for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.vmap):
            with pytest.raises(harl.HarlError, match=r"torch\.func"):
                transform(call)(a)
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module("./a.so"), tvm.cpu())["main"]
    found = main(*(tvm.runtime.tensor(each.numpy()) for each in (a, b, c, d, e)))
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-6)


class Ratio(nn.Module):
    def forward(self, top, bottom):
        return top / bottom


def test_where_the_positions_of_forward_are_unknown_inputs_go_by_name():
    example = {"bottom": torch.ones(2), "top": torch.ones(2)}
    model = model_of(torch.export.export(Ratio(), (), example), None)
    stored = (
        Signature(model.inputs, {}, []).to_json()[:-1] + ', "declared_order": ["top", "bottom"]}'
    )
    for signature in (
        Signature(model.inputs, {}, parameters=model.parameters),
        Signature.parse(stored, "An earlier export"),
    ):
        network = Network(signature, None)
        assert network._in_order((), {"top": 1, "bottom": 2}) == [2, 1]
        with pytest.raises(harl.HarlError, match=r"bottom \(by name\)"):
            network(*example.values())


@pytest.mark.skipif("x86" not in tvm.target.codegen.llvm_get_system_triple(), reason="x86 code")
@pytest.mark.filterwarnings("ignore:This network was tuned")
def test_an_export_of_version_4_runs():
    """Its model is `forward(x, scale=None, shift=None)`, and it adds `shift` to 4 numbers."""
    net, x = harl.load(FIXTURES / "network_v4.so"), np.arange(4, dtype="f")
    assert net(x, None, x).tolist() == [0, 2, 4, 6]
    with pytest.raises(harl.HarlError, match="scale=None"):
        net(x, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_module_which_has_no_signature_is_refused():
    with pytest.raises(harl.HarlError, match="ScriptModule"):
        model_of(torch.jit.trace(nn.Tanh().eval(), x := torch.ones(2)), x)


def branching(x, y):
    n, m = x.shape[0], y.shape[0]
    holds = (
        n % 4 == 1
        and n % (m - 6) != 11
        and torch.sym_max(n, m) != 17
        and ((n == 9) | (m > 3))
        and torch.sym_int(n * 0.3) < 7
    )
    return x + 1 if holds else x - 1, y * (n // (m - 8))


def test_each_guard_on_sizes_is_tested_at_each_call_in_each_form(tune):
    example, dims = (torch.zeros(5), torch.zeros(7)), ({0: Dim.AUTO}, {0: Dim.DYNAMIC})
    program = torch.export.export(Function(branching), example, dynamic_shapes=(dims,))
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    ranges = {"inputs_0_dim0": (2, 30), "inputs_1_dim0": (2, 20)}
    nets = [*forms_of(tune(Function(branching), example, dynamic_shapes=(dims,), ranges=ranges))]
    nets.append(tune(torch.export.load(file), example, ranges=ranges))
    for n, m in [(5, 7), (13, 4), (9, 2), (17, 18), (6, 7), (17, 4), (5, 17), (5, 3), (25, 7)]:
        wanted = branching(*(given := (torch.zeros(n), torch.ones(m))))
        for net in nets:
            if wanted[0][0] == 1:
                torch.testing.assert_close(net(*given), wanted)
            else:
                with pytest.raises(harl.HarlError, match=r"has assumed that .*inputs_._dim0"):
                    net(*given)
    for net in nets:
        for m in (6, 8):
            with pytest.raises(harl.HarlError, match=r"divides by .*, which is zero"):
                net(torch.zeros(5), torch.zeros(m))
