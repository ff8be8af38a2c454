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
EARLY_TRIALS = 64
