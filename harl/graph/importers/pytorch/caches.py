"""A model that takes or gives a cache of `transformers`, with its tensors in that place."""

import copy
import inspect
import sys
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from harl.graph.importers.pytorch.dynamic_shapes import Arguments, by_name
from harl.runtime.caches import halves_of, held_by, is_cache, tensors_of


def _has_cache(tree: Any) -> bool:
    return any(map(is_cache, pytree.tree_leaves(tree, is_cache)))


def flattened(tree: Any) -> Any:
    """With a tuple of tensors in the place of each cache."""
    if not _has_cache(tree):
        return tree
    return pytree.tree_map(lambda x: tensors_of(x) if is_cache(x) else x, tree, is_leaf=is_cache)


def taking_tensors(module: torch.nn.Module, arguments: Arguments) -> torch.nn.Module:
    """It takes `flattened` arguments, and makes new caches of those at each call."""
    leaves, shape = pytree.tree_flatten(arguments, is_cache)
    if not any(map(is_cache, leaves)):
        return module

    def forward(*args: object, **kwargs: object) -> object:
        pairs = zip(leaves, shape.flatten_up_to((args, kwargs)), strict=True)
        given = [_rebuilt(like, iter(each)) if is_cache(like) else each for like, each in pairs]
        args, kwargs = pytree.tree_unflatten(given, shape)
        return module.forward(*args, **kwargs)

    # With `**kwargs`, torch.export takes no dynamic shapes.
    declared = inspect.signature(module.forward).parameters
    kept = [each for each in declared.values() if each.kind is not each.VAR_KEYWORD]
    kept += [Parameter(x, Parameter.KEYWORD_ONLY) for x in arguments[1] if x not in declared]
    forward.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
    (taking := copy.copy(module)).forward = forward
    return taking


def _rebuilt(like: Any, tensors: Iterator[torch.Tensor]) -> object:
    """The model may change it. A sliding window's layer becomes one that drops nothing."""
    halves = list(map(copy.copy, halves_of(like)))
    for half in halves:
        half.layers = [_layer(each, tensors) for each in half.layers]
    return type(like)(*halves) if halves[1:] else halves[0]


def _layer(like: Any, tensors: Iterator[torch.Tensor]) -> object:
    state, library = vars(like), sys.modules["transformers.cache_utils"]
    is_static = isinstance(like, library.StaticLayer)
    layer = library.StaticLayer(like.max_cache_len) if is_static else library.DynamicLayer()
    if names := held_by(like):
        given = {name: next(tensors) for name in names}
        vars(layer).update(state | {k: x.clone() if is_static else x for k, x in given.items()})
    return layer


def with_flat_shapes(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> Any:
    """A cache may have one dict of axes for all its tensors, or one for each of its halves."""

    def flat(value: object, axes: Any) -> object:
        if not is_cache(value):
            return axes
        if axes is None:
            return (None,) * len(tensors_of(value))
        halves = halves_of(value)
        each = [axes] * len(halves) if isinstance(axes, dict) else axes
        if len(each) != len(halves):
            return tuple(axes)
        pairs = zip(halves, each, strict=True)
        return tuple(own if x.dim() else None for half, own in pairs for x in tensors_of(half))

    if not _has_cache(arguments):
        return dynamic_shapes
    given = by_name(module, arguments, dynamic_shapes)
    if isinstance(dynamic_shapes, dict):
        return {name: flat(given.get(name), axes) for name, axes in dynamic_shapes.items()}
    if isinstance(dynamic_shapes, list | tuple) and len(dynamic_shapes) == len(given):
        return tuple(map(flat, given.values(), dynamic_shapes))
    return dynamic_shapes
