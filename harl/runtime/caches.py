"""The key-value caches of `transformers`, which a network takes and gives as flat tuples."""

from typing import Any

from harl.core.errors import HarlError
from harl.runtime.arrays import class_in

_HELD = {
    "DynamicLayer": ("keys", "values"),
    "DynamicSlidingWindowLayer": ("keys", "values"),
    "StaticLayer": ("keys", "values", "cumulative_length"),
}
"""By the class of a cache's layer, the attributes that are all its state."""


def is_cache(value: object) -> bool:
    return isinstance(value, class_in("transformers.cache_utils", "Cache"))


def halves_of(cache: Any) -> list[Any]:
    """An encoder-decoder's has one for its self-attention, and one for its cross-attention."""
    if hasattr(cache, "cross_attention_cache"):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def held_by(layer: Any) -> tuple[str, ...]:
    """The names of its tensors. It has none until it has been written."""
    if (kind := type(layer).__name__) not in _HELD:
        raise HarlError(
            f"The model's cache has a {kind}, which HARL can't pass as tensors. Give it "
            "a DynamicCache(), or use_cache=False."
        )
    if layer.is_initialized and layer.is_sliding and layer.get_seq_length() != layer.keys.shape[-2]:
        raise HarlError(
            "The model's cache has dropped the tokens before its sliding window, so its tensors "
            "don't tell their positions. Start from a DynamicCache(), which keeps all."
        )
    return _HELD[kind] if layer.is_initialized else ()


def tensors_of(cache: Any) -> tuple[Any, ...]:
    layers = (layer for half in halves_of(cache) for layer in half.layers)
    return tuple(getattr(layer, name) for layer in layers for name in held_by(layer))
