"""What marks a network's function as attention."""

from tvm import tirx
from tvm.ir import Expr

from harl.core.softmax import Softmax

ATTENTION_KEY = "harl.attention"
"""The attribute of a function that is attention. It holds a `Softmax`."""


def normalised(mode: Softmax, scaled: Expr, total: Expr) -> Expr:
    """A weighted sum over its total of shares, which is at least 1 unless it is 0 or a NaN."""
    zero = tirx.const(0, "float32")
    if mode is not Softmax.PLAIN:
        scaled = tirx.Select(total < tirx.const(0.5, "float32"), zero, scaled)
    return tirx.Select(tirx.isnan(total), zero, scaled) if mode is Softmax.CLEANED else scaled
