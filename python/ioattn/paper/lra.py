"""Time steps of models the size of the Long Range Arena's, beside standard attention."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import ioattn
from ioattn.bench.chart import Chart
from ioattn.bench.measure import Attention
from ioattn.bench.results import Outcome
from ioattn.paper import baselines
from ioattn.paper.experiment import GIB, SPARSE, STANDARD, ExperimentContext
from ioattn.paper.model import Layers, Transformer

#: Each model has a batch for each length. The first model is that of Nystromformer's runs, and
#: the second the Arena's own for ListOps. Batches are about the most that standard attention fits
#: into 80 GB at length 4096; with smaller ones, the host would set the pace.
FULL = {
    Layers(2, 2, 32, 128): {1024: 512, 2048: 256, 4096: 128},
    Layers(6, 8, 64, 2048): {1024: 48, 2048: 24, 4096: 12},
}
QUICK = {Layers(2, 2, 32, 128): {256: 2, 512: 1}}
VOCABULARY, CLASSES, DROPOUT = 512, 10, 0.1


def run(ctx: ExperimentContext) -> None:
    ctx.results.title = f"A classifier's training step, with attention dropout {DROPOUT}"
    ctx.note(f"The tokens are random. {SPARSE} is ioattn under the butterfly pattern.")
    for layers, batches in (QUICK if ctx.quick else FULL).items():
        times = ctx.add(Chart(f"Step time, {layers}", "batch x length", "ms", "bars"))
        peaks = ctx.add(Chart(f"Peak memory, {layers}", "batch x length", "GiB", "bars"))
        for length, batch in ctx.cases(list(batches.items()), str(layers)):
            outcomes = _time(ctx, layers, batch, length)
            ctx.record(f"{batch} x {length}", outcomes, (times, float), (peaks, GIB))
        for name in ("ioattn", SPARSE):
            ctx.compare(times, STANDARD, name, mean=True)


def _time(ctx: ExperimentContext, layers: Layers, batch: int, length: int) -> dict[str, Outcome]:
    torch.manual_seed(0)
    with ctx.device:
        model = Transformer(layers, VOCABULARY, CLASSES)
        tokens, labels = (
            torch.randint(VOCABULARY, (batch, length)),
            torch.randint(CLASSES, (batch,)),
        )
    butterfly = ioattn.BlockMask.butterfly(length, device=ctx.device)

    def loss(attend: Attention) -> Tensor:
        return cross_entropy(model(tokens, partial(attend, dropout_p=DROPOUT)), labels)

    losses = {
        STANDARD: partial(loss, baselines.standard),
        "ioattn": partial(loss, ioattn.attention),
        SPARSE: partial(loss, partial(ioattn.attention, block_mask=butterfly)),
    }
    return ctx.time_steps(model, losses)
