import importlib.metadata
import warnings
from pathlib import Path

import pytest
import torch

from harl.torch_backend import backend
from tests.helpers import ROOT, log_entries
from tests.network import models
from tests.network.models import assert_same

pytestmark = pytest.mark.usefixtures("shared_workers")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


def compiled(model, **options):
    return torch.compile(
        model, backend=backend, options={"work_dir": "work", "max_trials": 2, **options}
    )


def trials():
    return sum(len(log_entries(folder, "trial")) for folder in Path("work").iterdir())


def test_it_is_registered_by_entry_point():
    assert (
        'torch_dynamo_backends]\nharl = "harl.torch_backend:backend"'
        in (ROOT / "pyproject.toml").read_text()
    )
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name="harl"):
        assert "harl" in torch.compiler.list_backends()


@pytest.mark.parametrize("make", [models.transformer, models.cnn], ids=["transformer", "cnn"])
def test_a_model_is_tuned_once_and_its_tuning_outlives_the_compiled_graph(make):
    for seed in range(2):
        model, inputs = make(seed)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "HARL leaves")
            warnings.filterwarnings("ignore", ".*holds no trial")
            outputs = compiled(model, max_trials=2 + seed)(*inputs)
        assert_same(torch.utils._pytree.tree_leaves(outputs), model, inputs)
        assert trials() == 2
        torch.compiler.reset()


def test_changed_weights_are_followed_and_gradients_are_right():
    model, (x,) = models.mlp()
    fast = compiled(model)
    with torch.no_grad():
        fast(x)
        model[0].weight.mul_(2)
        assert_same(fast(x), model, [x])
    ours, theirs = (
        torch.autograd.grad(f(x).square().sum(), model[0].weight) for f in (fast, model)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "dynamic", "reason"),
    [(torch.lgamma, False, "lgamma"), (torch.relu, True, "dynamic=False")],
)
def test_a_graph_that_cannot_be_taken_runs_eagerly_with_one_warning(function, dynamic, reason):
    fast = torch.compile(
        lambda x: function(x), backend=backend, dynamic=dynamic, options={"work_dir": "w"}
    )
    with pytest.warns(UserWarning, match=reason) as caught:
        outputs = [fast(x := torch.rand(8)), fast(x)]
    assert sum("HARL" in str(each.message) for each in caught) == 1
    torch.testing.assert_close(outputs, [function(x)] * 2)


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(Exception, match="Did you mean 'time_limit_s'"):
        compiled(torch.nn.ReLU(), time_limit=5)(torch.ones(2))
