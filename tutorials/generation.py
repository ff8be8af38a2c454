"""From a hub model to an export that writes text. Usage: python generation.py [SECONDS]

It needs the `transformers` extra, and downloads 300 MB from Hugging Face.
"""

import sys

import numpy as np
import torch
from torch.export import Dim
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 120
NAME, MOST_TOKENS = "google/flan-t5-small", 32
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).eval()
torch.set_grad_enabled(False)

# The prefill reads the prompt, and gives the first token's logits and the cache.
length, past = Dim("length", max=64), Dim("past", max=MOST_TOKENS)
start = torch.tensor([[model.config.decoder_start_token_id]])
prompt = tokenizer("Any text of a few tokens.", return_tensors="pt").input_ids
example = {"input_ids": prompt, "decoder_input_ids": start}
shapes = {"input_ids": {1: length}, "decoder_input_ids": None}
harl.tune_network(model, example, dynamic_shapes=shapes, time_limit_s=SECONDS).export("prefill.so")

# A step takes one token. The cache's first half grows, and its second is as long as the prompt.
first = model(**example)
example = {
    "decoder_input_ids": start,
    "encoder_outputs": (first.encoder_last_hidden_state,),
    "past_key_values": first.past_key_values,
}
shapes = {
    "decoder_input_ids": None,
    "encoder_outputs": ({1: length},),
    "past_key_values": ({2: past}, {2: length}),
}
harl.tune_network(model, example, dynamic_shapes=shapes, time_limit_s=SECONDS).export("step.so")

# From here on, a server needs only NumPy and a tokenizer.
prefill, step = harl.load("prefill.so"), harl.load("step.so")


def generated(prompt):
    out = prefill(input_ids=prompt, decoder_input_ids=start.numpy())
    encoded, tokens = (out.encoder_last_hidden_state,), [int(out.logits[0, -1].argmax())]
    while tokens[-1] != tokenizer.eos_token_id and len(tokens) < MOST_TOKENS:
        token, cache = np.array([tokens[-1:]]), out.past_key_values
        out = step(decoder_input_ids=token, encoder_outputs=encoded, past_key_values=cache)
        tokens.append(int(out.logits[0, -1].argmax()))
    return tokens


print(f"The step takes {step.inputs[0].name} and {len(step.inputs) - 1} more, for {step.ranges}.")
for text in ("Translate to German: The house is small, but the garden is large.", "Name a fruit."):
    prompt = tokenizer(text, return_tensors="pt").input_ids
    tokens = generated(prompt.numpy())
    assert tokens == model.generate(prompt, max_new_tokens=MOST_TOKENS)[0, 1:].tolist()
    print(f"{text} -> {tokenizer.decode(tokens, skip_special_tokens=True)}")
print("These are eager's tokens.")
