"""An operator as a network of one kernel, for a standalone export."""

from harl.build.plan import Plan, Step, View
from harl.measure.arguments import arguments_of
from harl.measure.check import Role
from harl.runtime.signature import Input, Output, Signature
from harl.sizes.symbolic import symbol
from harl.targets.text import TargetConfig
from harl.tir.blocks import blocks_of, identity
from harl.tir.operator import Operator
from harl.tir.variables import Variables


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
    return plan, Signature(inputs, target, outputs)
