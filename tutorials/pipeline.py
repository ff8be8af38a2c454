"""Tunes an image pipeline as one kernel. Usage: python pipeline.py [SECONDS]

It is a difference of two blurs with a soft threshold, which no library has as one operator.
"""

import sys

import numpy as np
import tvm
from tvm import te

import harl

HEIGHT, WIDTH = 480, 640


def box_blur(image, radius):
    """The mean over a square, with the border's pixels repeated."""
    dy, dx = (te.reduce_axis((-radius, radius + 1), name) for name in ("dy", "dx"))

    def pixel(y, x):
        row, column = te.min(te.max(y + dy, 0), HEIGHT - 1), te.min(te.max(x + dx, 0), WIDTH - 1)
        return te.sum(image[row, column], axis=[dy, dx])

    return te.compute(image.shape, pixel, f"box{radius}") / float((2 * radius + 1) ** 2)


def details():
    image = te.placeholder((HEIGHT, WIDTH), name="image")
    fine, coarse = box_blur(image, 1), box_blur(image, 3)
    return [image, te.compute(image.shape, lambda y, x: te.tanh(4 * (fine[y, x] - coarse[y, x])))]


def box_blur_in_numpy(image, radius):
    padded, side = np.pad(image, radius, "edge"), 2 * radius + 1
    return np.lib.stride_tricks.sliding_window_view(padded, (side, side)).mean(axis=(2, 3))


if __name__ == "__main__":
    result = harl.tune(details(), time_limit_s=float(sys.argv[1]) if sys.argv[1:] else 30)

    image = np.random.default_rng(0).random((HEIGHT, WIDTH), np.float32)
    given, output = tvm.runtime.tensor(image), tvm.runtime.empty(image.shape, "float32")
    result.build()["main"](given, output)
    wanted = np.tanh(4 * (box_blur_in_numpy(image, 1) - box_blur_in_numpy(image, 3)))
    np.testing.assert_allclose(output.numpy(), wanted, atol=1e-5)
    print(f"One call takes {result.latency_s * 1e6:.0f} microseconds, and agrees with NumPy.")
