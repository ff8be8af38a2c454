import torch

from harl.graph.importers.dispatch import model_of
from harl.graph.importers.pytorch.precision import exactly


def test_the_original_is_exact_whatever_the_caller_allows(request):
    class Noting(torch.nn.Linear):
        def forward(self, x):
            seen.append(matmul.fp32_precision)
            return super().forward(x)

    seen, matmul = [], torch.backends.mkldnn.matmul
    model = model_of(layer := Noting(256, 64).eval(), x := torch.randn(64, 256))
    expected = (x.double() @ layer.weight.double().T + layer.bias).detach().numpy()
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = "bf16"
    assert abs(model.original(model.example)[0] - expected).max() < 1e-5
    assert (seen[-1], matmul.fp32_precision) == ("ieee", "bf16")


def test_a_gpus_tf32_is_off_for_a_while_and_its_flags_can_still_be_read(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with exactly():
        assert torch.backends.cudnn.allow_tf32 is False
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.allow_tf32 is True
