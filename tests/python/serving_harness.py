"""A server's calls at a GPU's sizes.

Every unused slot holds NaN. Shapes vary freely, but each set of options, dims and dtypes costs a
compile, so the tests share a few.
"""

import pytest
import torch

from cache_harness import (
    cache_call,
    check_cache,
    draft_trees,
)
from harness import coin_flips, dropout, logits, random_mask, slopes

DEVICE = "cuda"
PAGE_SIZES = [1, 5, 8, 16, 48, 64, 256, None]
DIMS = [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)]
ALL_AT_ONCE = "drafts-window-softcap-alibi-sinks"
each_dim = pytest.mark.parametrize(("dim", "v_dim"), DIMS)
each_group = pytest.mark.parametrize("group", [1, 3, 4, 7, 16, 160])

# Each sequence is its length before the call, and its number of queries.
PROMPTS = [(0, 17), (0, 700), (1000, 129), (333, 256), (0, 128), (65, 63)]
MIXED = [
    *((900, 1), (0, 300), (-1, 1), (257, 4), (1500, 70), (0, 1), (40, 0)),
    *((127, 8), (-1, 40), (2100, 1), (15, 17), (640, 2)),
]
FEW = [(700, 1), (255, 4), (-1, 2), (0, 3), (1300, 8), (126, 5)]

# With a prefix of PREFIX, only the first of these appends to a shared page, at any page size.
PREFIX = 1003
SHARING = [(600, 3), *((1024 + 37 * n, 1 + n % 4) for n in range(20)), (-1, 1), (1100, 150)]


def packed_call(sequences, dtype=torch.bfloat16, **shape):
    lengths, queries = map(list, zip(*sequences, strict=True))
    return cache_call(lengths, DEVICE, dtype, queries=queries, **{"page_size": 16} | shape)


def grouped(group):
    kv_heads = 1 if group > 16 else 2
    return {"heads": group * kv_heads, "kv_heads": kv_heads}


def options_for(features, sequences, heads=8):
    """`features` names them, as in "causal-window"."""
    count, queries = len(sequences), max(n for _, n in sequences)
    keys = max(length + n for length, n in sequences)
    gains = torch.linspace(0.5, 1.5, count, device=DEVICE)
    makers = {
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (200, 3)},
        "softcap": lambda: {"softcap": 2.5},
        "alibi": lambda: {"alibi_slopes": slopes((count, heads), DEVICE) / 8},
        "sinks": lambda: {"sinks": logits((heads,), DEVICE, mean=4).detach()},
        "bias": lambda: {"bias": logits((heads, queries, keys), DEVICE).detach()},
        "mask": lambda: {"mask": coin_flips((count, 1, queries, keys), DEVICE)},
        "sparse": lambda: {
            "block_mask": random_mask(queries, keys, (48, 80), DEVICE, planes=(count, heads))
        },
        "dropout": lambda: dropout(0.2, DEVICE),
        "functions": lambda: {
            "score_mod": lambda s, b, h, i, j: s * gains[b] + (i - j + h) % 3,
            "mask_mod": lambda b, h, i, j: (i // 100 + j // 150 + b + h) % 3 > 0,
        },
        "drafts": lambda: {"draft_mask": draft_trees(count, queries, DEVICE)},
    }
    return {n: x for name in features.split("-") if name for n, x in makers[name]().items()}


def check(call, **options):
    __tracebackhide__ = True
    return check_cache(call, apart=True, **options)
