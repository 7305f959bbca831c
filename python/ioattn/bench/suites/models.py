"""Times whole steps of transformers' models by the wall clock, with "ioattn" beside "sdpa"."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ioattn.bench import model_zoo
from ioattn.bench.check import allowed_errors, apply_rule, require_finite
from ioattn.bench.errors import UsageError
from ioattn.bench.huggingface import load_transformers, loss_of, precise, with_attention
from ioattn.bench.measure import Tensors, Timing
from ioattn.bench.results import MS, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.training import Step, Trainer, mixed_precision

TIMING = Timing(calls=2, rounds=9, wall_clock=True)
#: Only the dtype and the peers count, as each model has its own sizes.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("SDPA",)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}
PASSES = {"generate": "forward", "training": "forward+backward"}
NEW_TOKENS = 16
NOTES = (
    "Weights and inputs are random, and SDPA chooses its own back end.",
    f"generate makes {NEW_TOKENS} tokens greedily, after prompts that are padded on the left.",
    "A training step includes clipping and AdamW. Llama's attention mask is all ones, and BERT has "
    "padding and dropout.",
)


def suite(selection: Selection) -> Suite:
    if selection.dims or selection.lengths or selection.causal is not None:
        raise UsageError("--dims, --lengths and --causal: the models suite has fixed models")
    if "backward" in (selection.passes or ()):
        raise UsageError("--passes: the models suite has only forward and forward+backward")
    transformers, grid, device = load_transformers(), selection.grid(GRIDS), selection.device
    recipes = {recipe.label: recipe for recipe in model_zoo.RECIPES[device.type]}

    def build(case: Case) -> dict[str, Step]:
        recipe = recipes[str(case["model"])]
        torch.manual_seed(0)
        with device:
            model, inputs = recipe.build(transformers, recipe, grid.dtype)
        steps = _generation if recipe.step == "generate" else _training
        return steps(model, inputs, grid.dtype)

    return Suite(
        title=f"Wall time of whole steps through transformers, in {grid.dtype_name}",
        cases=[{"step": recipe.step, "model": label} for label, recipe in recipes.items()],
        peers=grid.peers,
        build=build,
        passes=list(PASSES.values()),
        has_pass=lambda pass_name, case: pass_name == PASSES[str(case["step"])],
        time_unit=MS,
        timing=TIMING,
        notes=NOTES,
        versions={"transformers": transformers.__version__},
    )


def _training(model: Any, inputs: Tensors, dtype: torch.dtype) -> dict[str, Step]:
    trainer = Trainer(model.train(), dtype=dtype)

    def evaluate(model: Any, dtype: torch.dtype) -> Tensors:
        """Dropout is off here, as each implementation would draw its own mask."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        wide = weights[0].dtype
        given = {name: x.to(wide) if x.is_floating_point() else x for name, x in inputs.items()}
        with mixed_precision(trainer.device, dtype):
            output = model.eval()(**given)
        gradient = torch.cat([x.flatten() for x in torch.autograd.grad(output.loss, weights)])
        return {"out": output.logits.detach(), "the gradient": gradient}

    def check(name: str, results: Tensors) -> dict[str, float]:
        """Every step changes the weights, so each check computes its reference afresh."""
        found = evaluate(with_attention(name, model), dtype)
        require_finite(results | found)
        exact = evaluate(*precise(model, dtype))
        unfused = evaluate(with_attention("eager", model), dtype)
        return apply_rule(found, exact, allowed_errors(unfused, exact, dtype))

    return {
        name: trainer.measurable(
            partial(loss_of, with_attention(name, model), **inputs), partial(check, name)
        )
        for name in ("ioattn", "SDPA")
    }


def _generation(model: Any, inputs: Tensors, dtype: torch.dtype) -> dict[str, Step]:
    options = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    paddings = (inputs["attention_mask"] == 0).sum(1).tolist()
    model.eval()

    def generate(model: Any) -> Tensors:
        output = model.generate(**inputs, **options, do_sample=False)
        return {"tokens": output.sequences, "out": torch.stack(output.logits, 1)}

    @torch.no_grad()
    def logits_for(model: Any, tokens: Tensor) -> Tensors:
        """Each sequence runs alone, with neither padding nor a cache."""
        rows = (row[None, padding:-1] for row, padding in zip(tokens, paddings, strict=True))
        run = partial(model, use_cache=False, logits_to_keep=NEW_TOKENS)
        return {"out": torch.cat([run(row).logits for row in rows])}

    def check(results: Tensors) -> dict[str, float]:
        """Rounding can change a greedy choice, so the reference follows the call's own tokens."""
        require_finite(results)
        exact = logits_for(precise(model, dtype)[0], results["tokens"])
        unfused = logits_for(with_attention("eager", model), results["tokens"])
        return apply_rule({"out": results["out"]}, exact, allowed_errors(unfused, exact, dtype))

    return {
        name: Step(partial(generate, with_attention(name, model)), check, model.device)
        for name in ("ioattn", "SDPA")
    }
