"""One tuned encoder for any batch and length, unpadded. Usage: python bert.py [SECONDS]

It needs the `transformers` extra, and downloads 90 MB from Hugging Face.
"""

import statistics
import sys
import time

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 300
NAME = "sentence-transformers/all-MiniLM-L6-v2"
REQUESTS = [
    ["Rain."],
    ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."],
    ["The ferry leaves at six, unless the wind turns, and then it waits for the tide. " * 9],
    [f"Order {number} has left the warehouse{', at last' * number}." for number in range(8)],
]

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
torch.set_grad_enabled(False)


def tokens(sentences):
    """A batch is only as long as its longest sentence."""
    return tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt")


def embeddings(encoder, inputs):
    words = encoder(**inputs)[0] * inputs["attention_mask"][..., None]
    return torch.nn.functional.normalize(words.sum(1))


def latency_ms(encoder, inputs):
    time.sleep(0.1)  # The other side's threads go on spinning for a moment.
    samples = []
    for _ in range(5):
        began = time.perf_counter()
        encoder(**inputs)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples) * 1e3


example, axes = tokens(REQUESTS[0]), {0: Dim("batch", max=8), 1: Dim("length", max=256)}
shapes = dict.fromkeys(example, axes)
harl.tune_network(model, example, dynamic_shapes=shapes, time_limit_s=SECONDS).export("minilm.so")

net = harl.load("minilm.so")  # This is all that a server does.
for inputs in map(tokens, REQUESTS):
    ours, theirs = (embeddings(each, inputs) for each in (net, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    batch, length = inputs["input_ids"].shape
    eager_ms, ours_ms = (latency_ms(each, inputs) for each in (model, net))
    print(f"{batch} x {length:3} tokens: PyTorch {eager_ms:.1f} ms, HARL {ours_ms:.1f} ms")
