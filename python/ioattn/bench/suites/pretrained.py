"""Times pretrained models end to end by the wall clock, with "ioattn" beside "sdpa"."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ioattn.bench.check import allowed_errors, apply_rule, require_finite
from ioattn.bench.errors import UsageError
from ioattn.bench.huggingface import load_transformers, precise, with_attention
from ioattn.bench.measure import Tensors, Timing
from ioattn.bench.results import MS, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.training import Step

TIMING = Timing(calls=1, rounds=15, wall_clock=True)
#: Only the dtype and the peers count, as each model has its own sizes.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("SDPA",)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}
NEW_TOKENS = 24
NOTES = (
    "The weights come from the Hugging Face Hub. Tokens and audio features are random.",
    "The sentences of a batch have from all of its length to half of it.",
    f"Whisper and SmolLM2 make {NEW_TOKENS} tokens greedily.",
)


class Task(NamedTuple):
    model: str
    repository: str
    loader: str  #: This class of transformers' loads it.
    #: It returns the model's keyword arguments. A prompt to continue comes last.
    inputs: Callable[[Any, int, int], Tensors]
    batch: int
    length: int


def _tokens(model: Any, batch: int, length: int) -> Tensors:
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    tokens = torch.randint(1000, model.config.vocab_size, (batch, length))
    return {"attention_mask": mask.long(), "input_ids": tokens * mask}


def _speech(model: Any, batch: int, length: int) -> Tensors:
    config = model.config
    return {
        "input_features": torch.randn(batch, config.num_mel_bins, 2 * length, dtype=model.dtype),
        "decoder_input_ids": torch.full((batch, 1), config.decoder_start_token_id),
    }


_MINI_LM = "MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _tokens
_SMOL_LM = "SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _tokens
TASKS = (
    Task(*_MINI_LM, 1, 20),
    Task(*_MINI_LM, 32, 64),
    Task("Whisper-tiny", "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _speech, 1, 1500),
    Task(*_SMOL_LM, 1, 32),
    Task(*_SMOL_LM, 1, 700),
)


def suite(selection: Selection) -> Suite:
    if selection.dims or selection.lengths or selection.causal is not None:
        raise UsageError("--dims, --lengths and --causal: the pretrained suite has fixed inputs")
    transformers, grid = load_transformers(), selection.grid(GRIDS)
    tasks = {(task.model, f"{task.batch} x {task.length}"): task for task in TASKS}

    def build(case: Case) -> dict[str, Step]:
        task = tasks[str(case["model"]), str(case["batch x length"])]
        loader = getattr(transformers, task.loader)
        model = loader.from_pretrained(task.repository, dtype=grid.dtype).to(grid.device)
        torch.manual_seed(0)
        with grid.device:
            inputs = task.inputs(model, task.batch, task.length)
        return _steps(transformers, model.requires_grad_(False), inputs)

    return Suite(
        title=f"Wall time of pretrained models through transformers, in {grid.dtype_name}",
        cases=[{"model": model, "batch x length": size} for model, size in tasks],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        time_unit=MS,
        timing=TIMING,
        notes=NOTES,
        versions={"transformers": transformers.__version__},
    )


def _steps(transformers: ModuleType, model: Any, inputs: Tensors) -> dict[str, Step]:
    def in_one_pass(model: Any, tokens: Tensor | None = None) -> Tensors:
        """With `tokens`, it gives the logits from which the new ones among them were chosen."""
        given = {
            name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()
        }
        if tokens is None:
            return {"out": model(**given).last_hidden_state}
        given.pop("attention_mask", None)  # A single prompt has no padding.
        given[list(given)[-1]] = tokens[:, :-1]
        return {"out": model(**given, use_cache=False).logits[:, -NEW_TOKENS:]}

    def generate(model: Any) -> Tensors:
        """It goes round Whisper's own `generate`, which would choose how many tokens to make."""
        output = transformers.GenerationMixin.generate(
            model,
            **inputs,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            max_length=None,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return {"tokens": output.sequences, "out": torch.stack(output.logits, 1)}

    def check(results: Tensors) -> dict[str, float]:
        """Rounding can change a greedy choice, so the reference follows the call's own tokens."""
        require_finite(results)
        exact = in_one_pass(precise(model, model.dtype)[0], results.get("tokens"))
        unfused = in_one_pass(with_attention("eager", model), results.get("tokens"))
        allowed = allowed_errors(unfused, exact, model.dtype)
        return apply_rule({"out": results["out"]}, exact, allowed)

    run = generate if model.can_generate() else in_one_pass
    return {
        name: Step(partial(run, with_attention(name, model)), check, model.device)
        for name in ("ioattn", "SDPA")
    }
