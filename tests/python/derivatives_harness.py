"""Takes every derivative up to the second of a function of q, k, v, a bias and sinks."""

from dataclasses import replace
from unittest import mock

import torch
from torch.func import jvp, vjp

import reference
from accuracy import assert_no_faults, meaning_of, root_mean_square, yardstick
from harness import attend, learned_among, nan_workspace


def tensors_of(inputs, options):
    learned = {name: x.detach() for name, x in learned_among(options).items()}
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, **learned}


def random_direction(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(x.shape, generator=generator).to(x) for name, x in tensors.items()}


def derivatives(attention, tensors, seeds, first, second):
    """`attention(**tensors)` gives the output and the LSE, and `seeds` are their gradients."""

    def function(tensors):
        return attention(**tensors)

    def tangents(tensors):
        return jvp(function, (tensors,), (first,))[1]

    def gradients(tensors):
        results, pull_back = vjp(function, tensors)
        return pull_back(tuple(x.to(y) for x, y in zip(seeds, results, strict=True)))[0]

    once, twice = jvp(tangents, (tensors,), (second,))
    products = jvp(gradients, (tensors,), (first,))[1]
    names = "out'", "lse'", 'out"', 'lse"', *(f"d{name}'" for name in products)
    return dict(zip(names, (*once, *twice, *products.values()), strict=True))


def our_derivatives(options, *arguments):
    with mock.patch("ioattn._ops.tangents.allocate", nan_workspace):
        return derivatives(lambda **tensors: attend(**options | tensors), *arguments)


def check_derivatives(inputs, **options):
    """Holds each one's root-mean-square error to twice plain attention's, and two epsilons."""
    __tracebackhide__ = True
    meaning, tensors, dtype = (
        meaning_of(inputs, **options),
        tensors_of(inputs, options),
        inputs.q.dtype,
    )
    directions = random_direction(tensors, 1), random_direction(tensors, 2)

    def plain(q, k, v, **learned):
        return reference.attention(q, k, v, replace(meaning, **learned))

    def plain_in(dtype):
        point, *along = (
            {n: x.to(dtype) for n, x in each.items()} for each in (tensors, *directions)
        )
        return derivatives(plain, point, inputs[3:], *along)

    ours = our_derivatives(options, tensors, inputs[3:], *directions)
    coarse, units = yardstick(dtype)
    exact, rounded = plain_in(torch.float64), plain_in(coarse)
    faults = []
    for name, actual in ours.items():
        error = root_mean_square(actual - exact[name])
        allowed = 2 * units * root_mean_square(rounded[name] - exact[name])
        allowed += 2 * torch.finfo(dtype).eps * max(root_mean_square(exact[name]), 1)
        if not (error <= allowed and actual.isfinite().all() and exact[name].isfinite().all()):
            faults.append(
                f"{name}: the root-mean-square error is {error:.3g}, allowed {allowed:.3g}"
            )
    assert_no_faults(faults)
    return ours
