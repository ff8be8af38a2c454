"""Named networks, as their distinct subgraphs and how often each occurs."""

_LAYERS = 12

NETWORKS = {
    # BERT-base at batch 1 and sequence 128: 768 features, 12 heads of 64, and 3072 inside.
    "bert": {
        "dense:128x768x768,activation=none": 4 * _LAYERS,
        "batch_matmul:12x128x128x64": _LAYERS,
        "softmax:1536x128": _LAYERS,
        "batch_matmul:12x128x64x128": _LAYERS,
        "dense:128x3072x768,activation=gelu": _LAYERS,
        "dense:128x768x3072,activation=none": _LAYERS,
        "layer_norm:128x768": 2 * _LAYERS + 1,
        "dense:1x768x768,activation=tanh": 1,
    }
}
