"""Counts the tokens a second of transformers' generate_batch, with "ioattn" beside paged SDPA."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ioattn.bench import model_zoo
from ioattn.bench.check import allowed_errors, apply_rule, require_finite, sample
from ioattn.bench.errors import UsageError
from ioattn.bench.huggingface import load_transformers, precise, with_attention
from ioattn.bench.measure import Tensors, Timing
from ioattn.bench.results import Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.training import Step


class Load(NamedTuple):
    model: str
    size: model_zoo.Size
    requests: int
    longest: int  #: The prompts have from an eighth of this many tokens to all of them.
    new_tokens: int
    step_tokens: int  #: A step takes at most this many, so that prompts are cut into chunks.

    @property
    def label(self) -> str:
        return f"{self.requests} x ({self.longest // 8} to {self.longest} + {self.new_tokens})"


LOADS = {
    "cuda": Load("Llama 1B", model_zoo.LLAMA, 32, 1024, 32, 4096),
    "cpu": Load("tiny Llama", model_zoo.TINY, 3, 40, 4, 32),
}
#: Only the dtype and the peers count.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("SDPA",)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}
TIMING = Timing(calls=1, rounds=3, wall_clock=True)
PAGE = 256  # It is transformers' default.
CHECKED_REQUESTS = 4
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NOTES = (
    "Weights and prompts are random. The figure is the new tokens over the wall time of the whole "
    "call, which includes the prompts and setting up the cache. Neither side uses CUDA graphs.",
    "SDPA may choose any back end but cuDNN, which would build a plan for each step's new shape.",
)


def suite(selection: Selection) -> Suite:
    if selection.dims or selection.lengths or selection.causal is not None:
        raise UsageError("--dims, --lengths and --causal: the batching suite has a fixed model")
    if set(selection.passes or ()) - {"forward"}:
        raise UsageError("--passes: the batching suite has only a forward pass")
    transformers, grid, device = load_transformers(), selection.grid(GRIDS), selection.device
    load = LOADS[device.type]

    def build(case: Case) -> dict[str, Step]:
        torch.manual_seed(0)
        lengths = torch.randint(load.longest // 8, load.longest + 1, (load.requests,)).tolist()
        prompts = [torch.randint(1, load.size.vocabulary, (n,)).tolist() for n in lengths]
        with device:
            model = model_zoo.llama(transformers, load.size, grid.dtype).eval()
        models = {name: with_attention(name, model) for name in ("ioattn", "SDPA")}
        _hold_to_sdpa(models["SDPA"])
        check, tokens = partial(_check, model, prompts), load.requests * load.new_tokens
        return {
            name: Step(
                partial(_generate, transformers, each, prompts, load), check, device, work=tokens
            )
            for name, each in models.items()
        }

    return Suite(
        title=f"Continuous batching through transformers, in {grid.dtype_name}",
        cases=[{"model": load.model, "requests": load.label}],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        counts="tokens",
        timing=TIMING,
        notes=NOTES,
        versions={"transformers": transformers.__version__},
    )


def _hold_to_sdpa(model: Any) -> None:
    """transformers would exchange SDPA for any flash attention that it finds."""
    model._supports_flash_attn = False


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """generate_batch collects garbage twice as it ends. A walk over all the objects of the imported
    modules would take about as long as the generation."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _generate(
    transformers: ModuleType, model: Any, prompts: Sequence[list[int]], load: Load
) -> Tensors:
    """The cache is sized to hold every request twice, where by default it would fill the GPU."""
    pages = 2 * load.requests * ((load.longest + load.new_tokens) // PAGE + 1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=pages,
        max_batch_tokens=load.step_tokens,
        use_cuda_graph=False,
        return_logprobs=True,
    )
    greedy = transformers.GenerationConfig(
        max_new_tokens=load.new_tokens, do_sample=False, eos_token_id=-1
    )
    with sdpa_kernel(WITHOUT_CUDNN), _old_objects_frozen():
        results = model.generate_batch(prompts, greedy, batching, progress_bar=False).values()
    finished = [result for result in results if len(result.generated_tokens) == load.new_tokens]
    if len(finished) < len(prompts):
        reason = next((result.error for result in results if result.error), "see transformers' log")
        raise RuntimeError(f"only {len(finished)} of {len(prompts)} requests finished: {reason}")
    return {
        "tokens": torch.tensor([result.generated_tokens for result in finished]),
        "out": torch.tensor([result.logprobs for result in finished]),
    }


@torch.no_grad()
def _check(model: Any, prompts: Sequence[list[int]], results: Tensors) -> dict[str, float]:
    """Holds the new tokens' log-probabilities to the accuracy rule. Rounding can change a greedy
    choice, so the reference follows the call's own tokens."""
    require_finite(results)
    chosen = sample(len(prompts), CHECKED_REQUESTS)

    def of_request(model: Any, request: int) -> Tensor:
        new = results["tokens"][request]
        tokens = torch.tensor([prompts[request] + new[:-1].tolist()], device=model.device)
        logits: Tensor = model(tokens, use_cache=False, logits_to_keep=len(new)).logits[0]
        return logits.double().log_softmax(-1).cpu().gather(1, new[:, None])[:, 0]

    exact, unfused = (
        {"out": torch.stack([of_request(each, request) for request in chosen])}
        for each in (precise(model, model.dtype)[0], with_attention("eager", model))
    )
    allowed = allowed_errors(unfused, exact, model.dtype)
    return apply_rule({"out": results["out"][chosen]}, exact, allowed)
