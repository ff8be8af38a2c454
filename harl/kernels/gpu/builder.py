"""Writes what one thread of a GPU does. Only what it loads and stores are vectors."""

from harl.kernels import dots, nest
from harl.kernels.builder import Builder
from harl.kernels.expr import INDEX, Expr, Var, apply, cast, select
from harl.kernels.gpu import instructions
from harl.kernels.halves import wide
from harl.kernels.maths import FORMS, NEGLIGIBLE
from harl.kernels.nest import Address, Value

_MOVES = "const", "var", "load", "result", "cast", "bitcast", "select"
_SHORT_POWERS = 1, 2, 3, 4, -1, 0.5, -0.5


class ThreadBuilder(Builder):
    def __init__(self) -> None:
        super().__init__(())
        self._expanded = _expanded  # type: ignore[assignment]

    def given(self, name: str, count: float) -> tuple[Expr, Value]:
        """An index below `count` that the launch supplies."""
        self.define(variable := Var(name, INDEX, (0, count - 1)), value := Value(INDEX))
        return variable, value

    def call(
        self,
        function: instructions.Function,
        *arguments: Value | Address,
        dtype: str = "",
        lanes: int = 1,
    ) -> Value:
        """With no `dtype`, it gives nothing of use."""
        result = Value(dtype, lanes)
        self.body.append(nest.Call(result if dtype else None, *function, arguments))
        return result

    def lanes_of(self, vector: Value) -> list[Value]:
        return [self.shuffle([vector], [number]) for number in range(vector.lanes)]

    def _computed(self, node: Expr) -> Value:
        if node.op in dots.OPERATIONS:
            return self.call(instructions.dot(node.op), *map(self.value, node.args), dtype="int32")
        if node.op in ("floordiv", "floormod") and node.dtype == INDEX:
            a, b = node.args
            if a.low >= 0 and b.low > 0:  # Unsigned divisions take the fewest instructions.
                return self.compute(f"u{node.op[5:]}", self.value(a), self.value(b))
        return super()._computed(node)


def _expanded(node: Expr) -> Expr:
    """The same value from the operations that CUDA has."""
    if node.op not in _MOVES and any(each.dtype == "float16" for each in node.args):
        exact = apply(node.op, *map(wide, node.args))
        return cast(exact, node.dtype)
    match node.op, node.args:
        case "share", (x,):  # The intrinsic's error is far below an ulp of the shares' sum.
            return select(x < NEGLIGIBLE, 0, apply("fast_exp", x))
        case "sigmoid", (x,):
            return 1 / (1 + apply("exp", -x))
        case "rsqrt", (x,):
            return 1 / apply("sqrt", x)
        case "pow", (x, y) if y.op == "const" and y.value in _SHORT_POWERS:
            return FORMS["pow"](x, y)
    return node
