"""Targets as people type them. No TVM, so this can run while TVM is being imported."""

import json
import re
import shlex
from collections.abc import Mapping

from harl.core.errors import HarlError
from harl.core.json_lines import Json

TargetConfig = dict[str, Json]
"""A target as plain JSON."""
HOW = "Type llvm or native for the CPU, 'llvm -mcpu=NAME', cuda, JSON, or one of TVM's tags."
TF32 = "tf32"
_LISTS = ("mattr", "keys", "libs", "cl-opt")
_NUMBERS = ("num-cores", "opt-level", "vector-width")


def target_config(target: object) -> TargetConfig:
    """A target's attributes, or its tag. TVM no longer reads `llvm -mcpu=...` itself."""
    if target is None:
        return {"kind": "llvm"}
    if isinstance(target, Mapping):
        return dict(target)
    if not isinstance(target, str) and type(target).__name__ != "Target":
        raise HarlError(f"A target can't be a {type(target).__name__}. {HOW}")
    text = str(target).strip()
    try:
        if text.startswith("{"):
            return dict(json.loads(text))
        return _from_words(shlex.split(text))
    except ValueError as error:
        raise HarlError(f"Can't read the target {text!r}: {error}. {HOW}") from None


def same_device(a: TargetConfig, b: TargetConfig) -> bool:
    """Whether two targets generate code for the same kind of device, and as exactly."""
    keys = ("kind", "mcpu", "mattr", "mtriple", "arch")
    alike = all((a.get(key) or None) == (b.get(key) or None) for key in keys)
    return alike and allows_tf32(a) == allows_tf32(b)


def spelt(config: TargetConfig) -> TargetConfig:
    """What a user must type of a stored target, to name it."""
    keys = ("kind", "mtriple", "mcpu", "mattr", "num-cores", "arch", "libs")
    found = {key: value for key, value in config.items() if key in keys}
    triple = host_triple(config) if config["kind"] == "cuda" else None
    return found | ({"host": {"kind": "llvm", "mtriple": triple}} if triple else {})


def host_triple(config: TargetConfig) -> str | None:
    """That of the CPU beside a GPU, if the target names one."""
    return target_config(config.get("host")).get("mtriple") or None


def allows_tf32(config: TargetConfig) -> bool:
    """It is typed as `-tf32`. TVM takes no attribute of ours, so a `Target` has it as a library."""
    if config.get(TF32, False) not in (True, False):
        raise HarlError(f"{TF32} is true or false, not {config[TF32]!r}. Type cuda, or cuda -tf32.")
    return bool(config.get(TF32)) or TF32 in config.get("libs", ())


def _from_words(words: list[str]) -> TargetConfig:
    if not words:
        raise ValueError("it is empty")
    if len(words) == 1 and "/" in words[0]:
        return {"tag": words[0]}
    kind = "llvm" if words[0].startswith("-") else words.pop(0).lower()
    config: TargetConfig = {"kind": "llvm" if kind in ("native", "cpu") else kind}
    if chosen := re.fullmatch(r"cuda:([0-9]+)", kind):
        config = {"kind": "cuda", "gpu": int(chosen[1])}
    while words:
        option = re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", word := words.pop(0))
        if option is None:
            raise ValueError(f"{word!r} is not an option such as -mcpu=NAME")
        key, value = option[1].lower(), option[2]
        key = key.replace("_", "-") if config["kind"] == "llvm" else key
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        config[key] = _value(key, value)
    return config


def _value(key: str, text: str | None) -> Json:
    if key in _NUMBERS and not re.fullmatch(r"-?[0-9]+", text or ""):
        raise ValueError(f"-{key} takes a whole number")
    if text is None or text.lower() in ("true", "false"):
        return text is None or text.lower() == "true"
    if key in _LISTS:
        return text.split(",")
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text
