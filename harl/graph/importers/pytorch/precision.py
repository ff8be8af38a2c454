"""PyTorch as a reference. By default, its convolutions on a GPU round their operands to TF32."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """With all of float32's bits, whatever the caller has allowed. Those settings come back."""
    backends, on_gpu = torch.backends, torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    with contextlib.ExitStack() as stack:

        def change(holder: object, name: str, value: object) -> None:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        # The older settings go first. Reading one raises once it disagrees with the newer ones.
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        holders = [getattr(backends.mkldnn, name, None) for name in ("matmul", "conv", "rnn")]
        if on_gpu:
            with contextlib.suppress(RuntimeError):
                change(backends.cudnn, "allow_tf32", False)
            for kind in ("fp16", "bf16"):
                change(backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction", False)
            holders += [getattr(backends.cudnn, name, None) for name in ("conv", "rnn")]
            holders.append(backends.cuda.matmul)
        for holder in holders:
            if getattr(holder, "fp32_precision", None) in ("tf32", "bf16"):
                change(holder, "fp32_precision", "ieee")
        yield
