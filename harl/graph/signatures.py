"""An assembled network as a function that is called as its original was."""

from collections.abc import Iterator

import tvm
import tvm_ffi
from tvm import relax


def with_signature_of(
    original: relax.Function, assembled: tvm.IRModule, builder: relax.BlockBuilder
) -> relax.Function:
    """The `main` of `assembled`, with the original's parameters, attributes and nesting of results.

    Its kernels are added to the builder's module.
    """
    main, symbols = assembled["main"], {}
    for symbol, func in assembled.functions_items():
        if symbol.name_hint != "main":
            symbols[symbol] = builder.add_func(func, symbol.name_hint)
    parameters = dict(zip(main.params, original.params, strict=True))
    body = tvm_ffi.structural_map(
        main.body,
        [
            (tvm.ir.GlobalVar, lambda symbol: symbols.get(symbol, symbol)),
            (tvm.ir.Var, lambda var: parameters.get(var, var)),
        ],
    )
    flat = body.body.fields if isinstance(body.body, relax.Tuple) else [body.body]
    body = relax.SeqExpr(body.blocks, _nested(original.ret_ty, iter(flat)))
    function = relax.Function(original.params, body, original.ret_ty, main.is_pure, original.attrs)
    return builder.normalize(function)


def _nested(kind: relax.Type, results: Iterator[relax.Expr]) -> relax.Expr:
    if isinstance(kind, relax.TupleType):
        return relax.Tuple([_nested(each, results) for each in kind.fields])
    return next(results)
