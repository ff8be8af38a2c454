"""distilgpt2's `generate` through `torch.compile`: `python -m benchmarks.ranges.decoder`."""

import copy
import resource
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import transformers

from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, paired, table
from harl.torch_backend import backend

NAME = "distilbert/distilgpt2"
TEXT = "The tuner searches for a schedule while the kettle boils, and nobody minds the wait. " * 4
PROMPTS = (7, 23, 61)
TOKENS = 48


@click.command()
@click.option("--seconds", default=60, show_default=True, help="For each graph. 0 is no trial.")
@click.option("--rounds", default=3, show_default=True, help="For each prompt.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
@click.option("--freeze", is_flag=True, help="Compile the weights in. Else they are read live.")
def main(seconds: int, rounds: int, folder: Path | None, freeze: bool) -> None:
    torch.set_num_threads(this_cpu()["num-cores"])
    limit = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
    eager = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    fast = copy.copy(eager)
    options: Any = {"work_dir": str(race_folder(folder)), "freeze": freeze, **limit}
    fast.forward = torch.compile(eager.forward, backend=backend, options=options)
    text = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    rows = []
    for cache in ("dynamic", "static"):
        ours, theirs = list[float](), list[float]()
        settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
        heats = [
            {
                side: partial(
                    model.generate, text[:, :count], cache_implementation=cache, **settings
                )
                for side, model in (("HARL", fast), ("eager", eager))
            }
            for count in PROMPTS[::-1]
        ]
        for calls in heats:
            assert torch.equal(calls["HARL"](), calls["eager"]()), "The tokens differ."
        for calls in heats:
            times = in_turn(calls, rounds, warm_up_s=0)
            ours, theirs = ours + times["HARL"], theirs + times["eager"]
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        speed = f"{TOKENS / statistics.median(ours):.0f}"
        rows.append([cache, speed, f"{paired(theirs, ours):.2f}", f"{peak_bytes / 1e9:.1f} GB"])
    click.echo(table(["Cache", "Tokens a second", "Over eager", "The process's peak"], rows))


if __name__ == "__main__":
    main()
