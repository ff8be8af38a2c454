"""An operator as a network of one kernel, which takes what it reads and gives what it writes."""

import tvm
from tvm import relax, te, tirx

from harl.build.plan import Plan, Step, View
from harl.core.dtypes import bits
from harl.core.errors import HarlError
from harl.measure.arguments import arguments_of
from harl.measure.check import Role
from harl.runtime.signature import Input, Output, Signature
from harl.sizes.shapes import sources_of
from harl.sizes.symbolic import symbol
from harl.targets.text import TargetConfig
from harl.tir.blocks import blocks_of, identity
from harl.tir.operator import Operator
from harl.tir.variables import Variables, expression


def as_network(operator: Operator, target: TargetConfig) -> tuple[Plan, Signature]:
    """A buffer that is updated in place is an input, and its updated copy is an output."""
    mod, plan, inputs, outputs, views = operator.mod, Plan(), [], [], []
    variables = Variables.of(mod["main"])
    symbols = {name: symbol(name, *ends) for name, ends in operator.ranges.items()}
    written = {identity(a.buffer) for block in blocks_of(mod) for a in block.accesses if a.write}
    for buffer, argument in zip(mod["main"].params, arguments_of(mod), strict=True):
        shape = [variables.value(extent, symbols) for extent in buffer.shape]
        view = View.new(shape, argument.dtype)
        if argument.role is not Role.OUTPUT:
            plan.inputs.append(view)
            inputs.append(Input(argument.name, shape, argument.dtype))
        if identity(buffer) in written:
            if argument.role is not Role.OUTPUT:
                plan.steps.append(Step(None, [view, view := View.new(shape, argument.dtype)]))
            plan.outputs.append(view)
            outputs.append(Output(argument.name, argument.dtype))
        views.append(view)
    plan.steps.append(Step("main", views))
    plan.input_alignment = max((bits(each.dtype) // 8 for each in inputs), default=1)
    for name in symbols.keys() - sources_of([each.shape for each in inputs]).keys():
        raise HarlError(f'No input tells the size {name}. Give build()["main"] the outputs too.')
    return plan, Signature(inputs, target, outputs)


def as_relax(plan: Plan, kernel: tirx.PrimFunc) -> tvm.IRModule:
    """The same plan for TVM's virtual machine, which runs a GPU's."""
    sources, blocks = sources_of([each.shape for each in plan.inputs]), relax.BlockBuilder()
    axes = {(s.number, s.axis): tirx.Var(name, "int64") for name, s in sources.items()}
    symbols = {name: s.solved(axes[s.number, s.axis]) for name, s in sources.items()}

    def shape_of(view: View, number: int = -1) -> list[tvm.ir.Expr]:
        sizes = (expression(each, symbols, "int64") for each in view.shape)
        return [axes.get((number, axis), size) for axis, size in enumerate(sizes)]

    values = {
        view: relax.Var(f"input{n}", relax.TensorType(shape_of(view, n), view.dtype))
        for n, view in enumerate(plan.inputs)
    }
    kernel = kernel.without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
    *copies, call = plan.steps
    with blocks.function("main", list(values.values()), {"relax.force_pure": True}):
        for old, new in (each.arguments for each in copies):
            values[new] = blocks.emit_te(
                lambda x: te.compute(x.shape, lambda *i: x(*i)), values[old]
            )
        for view in (each for each in call.arguments if each not in values):
            shape = relax.ShapeExpr(shape_of(view))
            values[view] = blocks.emit(relax.op.builtin.alloc_tensor(shape, view.dtype, 0))
        symbol = blocks.add_func(kernel, "kernel")
        blocks.emit(relax.Call(symbol, [values[each] for each in call.arguments]))
        outputs = [values[each] for each in plan.outputs]
        blocks.emit_func_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    return blocks.get()
