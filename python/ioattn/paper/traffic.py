"""Compare predicted traffic with the bytes that Nsight Compute counts."""

from collections.abc import Iterator
from dataclasses import replace

from ioattn.bench.chart import Chart
from ioattn.paper import profiler
from ioattn.paper.experiment import MIB, ExperimentContext
from ioattn.paper.probes import DIM, TILE, Method, Probe

TILES = (32, 48, 64, 96, TILE)  # Fewer queries would go to the kernels for decoding.
DENSITIES = ("1/64", "1/16", "1/4", "1")


def run(ctx: ExperimentContext) -> None:
    heads = 1 if ctx.quick else 4
    ctx.results.title = f"Memory traffic in bfloat16, with heads x dim = {heads} x {DIM}"
    points = list(_points(ctx, heads))
    if ctx.device.type == "cuda":
        counted = profiler.measure([probe for _, _, probe in points], ctx.device)
        ctx.note("L2 is the traffic between the multiprocessors and the L2 cache, and DRAM beyond.")
        ctx.note(
            f"Predictions take the Hopper kernels' tile of {TILE}, which smaller ones part-fill."
        )
    else:
        counted = []
        ctx.note("Traffic is only predicted: Nsight Compute measures it on a GPU.")
        ctx.note("The CPU's kernels also hold a workspace for each thread, which is not predicted.")
    for index, (chart, x, probe) in enumerate(points):
        chart.put(x, f"{probe.method}, predicted", probe.predict().traffic / MIB)
        if counted:
            chart.put(x, f"{probe.method}, L2", counted[index].l2 / MIB)
            chart.put(x, f"{probe.method}, DRAM", counted[index].dram / MIB)

    memory = ctx.add(Chart("Extra memory, both passes", "length", "MiB", "log"))
    probes = [probe for _, _, probe in points if probe.backward]
    for probe in ctx.cases(probes, "memory"):
        memory.put(probe.length, f"{probe.method}, predicted", probe.predict().extra_memory / MIB)
        memory.put(probe.length, f"{probe.method}, measured", probe.extra_memory(ctx.device) / MIB)


def _points(ctx: ExperimentContext, heads: int) -> Iterator[tuple[Chart, int | str, Probe]]:
    longest: dict[Method, int] = {"tiled": 262144, "standard": 16384}
    lengths = (256, 512) if ctx.quick else (1024, 4096, 16384, 65536, 262144)
    for name in ("Forward", "Backward"):
        chart = ctx.add(Chart(f"{name} against length", "length", "MiB", "log"))
        for method, most in longest.items():
            for length in (length for length in lengths if length <= most):
                yield chart, length, Probe(method, length, heads, backward=name == "Backward")

    probe = Probe("tiled", 1536 if ctx.quick else 12288, heads)
    chart = ctx.add(Chart(f"Forward at length {probe.length}", "queries in a tile", "MiB", "log"))
    for tile in TILES:
        yield chart, tile, replace(probe, tile=tile)

    probe = Probe("block-sparse", 8192 if ctx.quick else 65536, heads)
    chart = ctx.add(Chart(f"Forward at length {probe.length}", "density", "MiB", "log"))
    for density in DENSITIES:
        yield chart, density, replace(probe, density=density)
