"""A pretrained sentence encoder: the same embeddings, sooner. Usage: python bert.py [SECONDS]

It needs the `transformers` extra, and downloads 90 MB from Hugging Face.
"""

import statistics
import sys
import time

import torch
from transformers import AutoModel, AutoTokenizer

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 120
NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()


def tokens(sentence):
    """Kernels are tuned for fixed shapes, so every sentence is padded to one length."""
    return tokenizer(sentence, padding="max_length", max_length=64, return_tensors="pt")


def embedding(encoder, inputs):
    words = encoder(**inputs)[0][inputs["attention_mask"] == 1]
    return torch.nn.functional.normalize(words.mean(0), dim=0)


def latency_ms(encoder, inputs):
    time.sleep(0.2)  # The other side's threads go on spinning for a moment.
    samples = []
    for _ in range(15):
        began = time.perf_counter()
        encoder(**inputs)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples) * 1e3


net = harl.tune_network(model, tokens(SENTENCES[0]), time_limit_s=SECONDS)

with torch.no_grad():
    ours, theirs = (torch.stack([embedding(f, tokens(s)) for s in SENTENCES]) for f in (net, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    for sentence, similarity in zip(SENTENCES, ours @ ours[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    inputs = tokens(SENTENCES[0])
    print(f"PyTorch {latency_ms(model, inputs):.1f} ms, HARL {latency_ms(net, inputs):.1f} ms")
