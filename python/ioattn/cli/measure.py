"""Turns an attention function into a call that runs one pass, and measures such a call."""

import gc
import os
import time
from collections.abc import Callable
from itertools import accumulate

import torch

Tensors = dict[str, torch.Tensor]
Attention = Callable[..., torch.Tensor]
Call = Callable[[], Tensors]

#: Each pass's operations, as a multiple of the forward pass's.
PASS_WORK = {"forward": 1.0, "backward": 2.5, "forward+backward": 3.5}
#: Likewise the bytes that it must move. Forward has q, k, v and out; backward, their gradients too.
PASS_BYTES = {"forward": 1, "backward": 2, "forward+backward": 3}

ROUNDS = 5
CALLS_PER_ROUND = 3
IDLE_CYCLES = 10_000_000  # About 5 ms.


def bind_pass(name: str, attend: Attention, inputs: Tensors, grad: torch.Tensor) -> Call:
    """A call that runs the pass and returns "out", or "dq", "dk" and so on, or all of them."""
    if name == "forward":
        return lambda: {"out": attend(*inputs.values()).detach()}

    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    out = attend(*leaves)
    # Kernels copy an output gradient whose strides differ from their output's.
    grad = torch.empty_like(out).copy_(grad)

    def gradients(out: torch.Tensor, retain_graph: bool) -> Tensors:
        found = torch.autograd.grad(out, leaves, grad, retain_graph=retain_graph)
        return {f"d{name}": tensor for name, tensor in zip(inputs, found, strict=True)}

    def both() -> Tensors:
        out = attend(*leaves)
        return {"out": out.detach(), **gradients(out, retain_graph=False)}

    return (lambda: gradients(out, retain_graph=True)) if name == "backward" else both


def time_round(call: Call, device: torch.device, calls: int = CALLS_PER_ROUND) -> float:
    """Milliseconds a call. On a GPU, device time: the calls are queued behind an idle kernel."""
    if device.type == "cpu":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1e3

    # If the idle kernel ends before the last call is queued, the round repeats with a longer one.
    for patience in (1, 2, 4, 16, 64):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(patience * IDLE_CYCLES)  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(calls):
            call()
        end.record()
        queued_in_time = not start.query()  # type: ignore[no-untyped-call]
        end.synchronize()
        ms: float = start.elapsed_time(end) / calls
        if queued_in_time:
            return ms
    raise RuntimeError("it synchronises with the GPU, so its launch cost cannot be hidden")


def time_by_the_wall(call: Call, device: torch.device, calls: int) -> float:
    """Milliseconds a call, until the device has finished them all."""
    torch.get_device_module(device).synchronize(device)
    began = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module(device).synchronize(device)
    return (time.perf_counter() - began) * 1e3 / calls


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that the call holds at once from PyTorch's allocator, results included."""
    # An older tensor that was freed during the call would lower the figure.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _peak_on_gpu(call, device) if device.type == "cuda" else _peak_on_cpu(call)
    finally:
        if collecting:
            gc.enable()


def _peak_on_gpu(call: Call, device: torch.device) -> int:
    # Autograd's thread may still hold the last pass's gradients. An empty pass queues behind that.
    nothing = torch.empty(0, device=device, requires_grad=True)
    torch.autograd.grad(nothing, nothing, nothing)

    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _peak_on_cpu(call: Call) -> int:
    # Otherwise a CUDA build's profiler logs an error on a machine without a GPU.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
