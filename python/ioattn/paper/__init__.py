"""The FlashAttention paper's experiments run here, on the harness of `ioattn.bench`.

Each has `run(ctx, **flags)`, where a flag that is None takes the experiment's default.
"""

from ioattn.paper import (
    bert,
    context,
    documents,
    gpt2,
    long_range,
    lra,
    lra_accuracy,
    path_256,
    path_x,
    scaling,
    traffic,
)

EXPERIMENTS = {
    "scaling": scaling,
    "io": traffic,
    "gpt2": gpt2,
    "context": context,
    "documents": documents,
    "bert": bert,
    "lra": lra,
    "lra-accuracy": lra_accuracy,
    "path-x": path_x,
    "path-256": path_256,
    "long-range": long_range,
}
