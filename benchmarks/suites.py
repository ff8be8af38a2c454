"""The operators that are raced."""

REGULAR = (
    "gemm:512x512x512",
    "gemm:1024x1024x1024",
    "gemm:128x3072x768",
    "batch_matmul:12x128x128x64",
    "conv2d:14x14x256x256",
    "conv2d:224x224x3x64,kernel=7,stride=2",
)
AWKWARD = ("gemm:509x521x523", "conv2d:19x19x67x131")
SUITES = {"core": REGULAR + AWKWARD, "regular": REGULAR, "quick": REGULAR[::2]}
LONG = (REGULAR[1], REGULAR[2], REGULAR[4])
"""These also get a peer's run of `LONG_TRIALS`."""
EARLY_TRIALS, TRIALS, LONG_TRIALS = 64, 256, 1000
CHECKPOINTS = (64, 128, 192, 256, 512)
"""A peer's best is also kept after this many trials."""
