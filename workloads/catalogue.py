"""The named operators: their sizes, options and defaults. No TVM, so that `--help` is quick."""

from dataclasses import dataclass, field

from harl.core.json_lines import Json

Options = dict[str, Json]
DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "int32")
FLOAT_DTYPES = DTYPES[:4]
ACTIVATIONS = ("relu", "gelu", "sigmoid", "tanh", "none")


@dataclass(frozen=True)
class Family:
    """How one operator is spelt. `operators` has a function of the same name that builds it."""

    sizes: tuple[str, ...]
    example: str
    summary: str
    options: dict[str, int | str | None] = field(default_factory=dict)
    """Each option's default. A padding of None follows from the kernel."""
    dtypes: tuple[str, ...] = DTYPES


_WINDOW: dict[str, int | str | None] = {"kernel": 3, "stride": 1, "padding": None, "batch": 1}

FAMILIES = {
    "gemm": Family(("M", "N", "K"), "512x512x512", "A[M,K] @ B[K,N]"),
    "dense": Family(
        ("M", "N", "K"),
        "128x3072x768,activation=gelu",
        "activation(X[M,K] @ W[N,K].T + bias[N])",
        {"activation": "relu"},
    ),
    "batch_matmul": Family(("B", "M", "N", "K"), "12x128x128x64", "A[B,M,K] @ B[B,K,N]"),
    "conv1d": Family(("W", "CIN", "COUT"), "256x64x128,stride=2", "NWC data, WIO weights", _WINDOW),
    "conv2d": Family(
        ("H", "W", "CIN", "COUT"),
        "224x224x3x64,kernel=7,stride=2",
        "NHWC data, HWIO weights",
        _WINDOW,
    ),
    "conv3d": Family(
        ("D", "H", "W", "CIN", "COUT"), "16x14x14x64x64", "NDHWC data, DHWIO weights", _WINDOW
    ),
    "depthwise_conv2d": Family(("H", "W", "C"), "112x112x32", "NHWC data, HWC weights", _WINDOW),
    "conv2d_transpose": Family(
        ("H", "W", "CIN", "COUT"),
        "8x8x256x128",
        "NHWC data, HWIO weights",
        {**_WINDOW, "kernel": 4, "stride": 2},
    ),
    "softmax": Family(("ROWS", "COLUMNS"), "1536x128", "along each row", dtypes=FLOAT_DTYPES),
    "layer_norm": Family(
        ("ROWS", "COLUMNS"), "128x768", "along each row, with gain and bias", dtypes=FLOAT_DTYPES
    ),
}
