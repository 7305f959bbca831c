"""Runs a model of transformers' with each implementation of attention."""

import copy
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import ioattn
from ioattn.bench.errors import UsageError

#: Each name that is shown stands for this attn_implementation.
IMPLEMENTATIONS = {"eager": "eager", "SDPA": "sdpa", "ioattn": "ioattn"}
IGNORED = -100  # A token with this label has no loss.


def load_transformers() -> ModuleType:
    try:
        transformers = importlib.import_module("transformers")
        ioattn.transformers.register()
    except ImportError as error:
        raise UsageError(f"this run needs `pip install transformers` ({error})") from error
    return transformers


def with_attention(name: str, model: Any) -> Any:
    """Returns a model that shares this one's weights. Switching one model to and fro would walk
    all its modules within the timed steps."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    other = copy.deepcopy(model, shared)
    other.set_attn_implementation(IMPLEMENTATIONS[name])
    return other


def precise(model: Any, dtype: torch.dtype) -> tuple[Any, torch.dtype]:
    """Returns a copy with eager attention and twice the bits of `dtype`, and the copy's dtype."""
    wide = torch.float32 if dtype.itemsize == 2 else torch.float64
    return with_attention("eager", copy.deepcopy(model).to(wide)), wide


def loss_of(model: Any, **inputs: Tensor) -> Tensor:
    loss: Tensor = model(**inputs).loss
    return loss


def sdpa_backend(loss: Tensor) -> str:
    """PyTorch chooses the back end, and the name of a node in the graph tells which it chose."""
    nodes, seen = [loss.grad_fn], set()
    while nodes and "ScaledDotProduct" not in type(nodes[-1]).__name__:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return type(nodes[-1]).__name__.partition("Backward")[0] if nodes else "its math back end"
