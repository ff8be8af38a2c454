"""The tutorials and the manual's examples, at a small budget. Those for boards and Ansor are run
beside their other tests."""

import re
import runpy
import shlex
import sys
from functools import partial

import pytest
import transformers

from harl.core.limits import Limits
from harl.driver import request
from harl.sizes.settings import RANGES
from tests.helpers import ROOT

pytestmark = [pytest.mark.usefixtures("shared_server"), pytest.mark.filterwarnings("ignore")]
MANUAL = ["tuning", "networks", "objectives", "cli", "serving", "cache", "pytorch"]
FROM_THE_HUB = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "generation": "google/flan-t5-small",
}
PAGES = ["README.md", *(f"docs/{name}.md" for name in MANUAL)]


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("first_gemm", "gemm.so"),
        ("own_operator", "shortest_paths.py"),
        ("pipeline", "agrees with NumPy"),
        ("metaschedule_gemm", "sch.split"),
        ("memory_cap", "bytes of scratch memory"),
        ("standalone", "as PyTorch does"),
        ("bert", "HARL"),
        ("training_step", "HARL"),
        ("generation", "eager's tokens"),
    ],
)
@pytest.mark.slow(after=6)
def test_the_tutorial_runs(name, printed, monkeypatch, capsys, override):
    override(RANGES, product_cells=1, other_cells=1)
    if name == "bert":
        one_layer = partial(transformers.AutoModel.from_pretrained, num_hidden_layers=1)
        monkeypatch.setattr(transformers.AutoModel, "from_pretrained", one_layer)
    if name in FROM_THE_HUB:
        try:
            transformers.AutoConfig.from_pretrained(FROM_THE_HUB[name])
        except OSError:
            pytest.skip("needs Hugging Face")
    monkeypatch.setattr(sys, "argv", [name, "1"])
    runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow(after=2)
def test_the_pages_examples_run(page, monkeypatch, command):
    """Each has one trial. A named network has a test of its own in the race, and is left out."""
    checks = request.Request.__post_init__

    def hurried(self):
        checks(self)
        object.__setattr__(self, "limits", Limits(None, min(self.limits.max_trials or 1, 1)))

    monkeypatch.setattr(request.Request, "__post_init__", hurried)
    text, names, ran = (ROOT / page).read_text(), {}, 0
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "...," not in code:
            exec(code.replace('backend="harl"', "backend=backend"), names := names | _imports())
            ran += 1
    for line in re.findall(r"^harl (.*)", text, re.MULTILINE):
        if not re.search(r"bert|resnet|mobilenet|onnx|--rpc|WORKLOAD", line):
            command(*shlex.split(line, comments=True))
            ran += 1
    assert ran


def _imports():
    from harl.torch_backend import backend  # A checkout that isn't installed has no entry point.

    return {"backend": backend}
