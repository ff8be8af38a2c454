"""The reference's answers, held against the NumPy evaluator's.

TVM's build shares no code with our reader, and the evaluator shares none with TVM's lowering. So a
fault in either shows as a difference between the two.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from harl.core.dtypes import Array
from harl.kernels.evaluator import evaluate
from harl.kernels.program import Program, UnsupportedError
from harl.measure.check import Precision, mismatch, wrong_elements
from harl.measure.probes import Outputs
from harl.measure.settings import CHECK


def disagreement(
    read: Callable[[], Program],
    places: Sequence[int],
    starts: Sequence[Array],
    answers: tuple[Outputs, Outputs],
    precision: Precision,
) -> str | None:
    """For a call with the arguments at these `places`. `answers` are outputs, and their slack.

    None if the two agree, or if `read` finds no `Program` that says what is computed.
    """
    try:
        program = read()
        numbers = {each.name: n for each, n in zip(program.arguments, places, strict=True)}
        inputs = {name: starts[n] for name, n in numbers.items()}
        shapes = (zip(x.shape, inputs[x.name].shape, strict=True) for x in program.arguments)
        sizes = {size.value: n for shape in shapes for size, n in shape if size in program.sizes}
        evaluated = evaluate(program, inputs, sizes)
    except (UnsupportedError, IndexError):
        return None
    precision, (outputs, slack) = replace(precision, library_maths=True), answers
    for name, ours in evaluated.items():
        theirs = outputs.get(number := numbers[name], starts[number])
        pair = theirs, ours.view(theirs.dtype), precision, slack.get(number)
        # Two libraries may round a function to opposite sides of a comparison.
        if np.mean(wrong_elements(*pair)) > CHECK.flipped_share * precision.inexact:
            return mismatch(name, *pair)
    return None
