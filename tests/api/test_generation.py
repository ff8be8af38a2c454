"""A prefill and a decoding step, exported and served on NumPy's arrays."""

import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim

import harl

PAST = {2: Dim("past", max=16)}


@pytest.fixture(autouse=True)
def _unscheduled(monkeypatch):
    monkeypatch.setattr("harl.driver.apply_best.untimed", lambda *_, **__: {})  # It is slow.
    torch.manual_seed(0)


def decoder(kind, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **sizes, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def served(tune, model, example, name, shapes=None):
    return harl.load(tune(model, example, dynamic_shapes=shapes).export(f"{name}.so"))


def assert_generates(model, prompt, first, step):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True}
    expected = model.generate(prompt, return_dict_in_generate=True, **options)
    out = first
    for logits, token in zip(expected.logits, expected.sequences[0, -5:].tolist(), strict=True):
        np.testing.assert_allclose(out.logits[:, -1], logits, 1e-3, 1e-3)
        out = step(np.array([[token]]), out.past_key_values)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["growing", "windowed", "static"])
@pytest.mark.slow(after=1)
def test_a_decoder_gives_eagers_logits(kind, tune):
    model = decoder("mistral", sliding_window=4) if kind == "windowed" else decoder("llama")
    prompt, start = torch.randint(3, 50, (1, 3)), {}
    if kind != "growing":
        static = transformers.StaticCache(model.config, max_cache_len=12)
        start = {"past_key_values": static if kind == "static" else transformers.DynamicCache()}
    prefill = served(tune, model, {"input_ids": prompt, **start}, "prefill")
    with torch.no_grad():
        cache = model(prompt, **start).past_key_values
    shapes = None if kind == "static" else {"input_ids": None, "past_key_values": PAST}
    step = served(
        tune, model, {"input_ids": prompt[:, :1], "past_key_values": cache}, "step", shapes
    )
    assert cache.get_seq_length() == 3
    first = prefill(prompt.numpy())
    assert_generates(model, prompt, first, lambda new, past: step(new, past_key_values=past))
    np.testing.assert_allclose(
        *(step(prompt[:, :1], past_key_values=x).logits for x in (cache, first.past_key_values)),
        1e-3,
        1e-3,
    )
    if kind == "growing":
        assert [f"{x.name} {x.shape}" for x in step.inputs[:2]] == [
            "input_ids [1, 1]",
            "past_key_values_0 [1, 1, past, 8]",
        ]
        assert (step.ranges, step.outputs[0].name) == ({"past": (1, 16)}, "logits")


def test_a_cache_that_has_dropped_tokens_is_refused(tune):
    with pytest.raises(harl.HarlError, match=r"sliding window.*DynamicCache\(\)"):
        tune(decoder("mistral", sliding_window=4), torch.ones(1, 6, dtype=torch.long))
