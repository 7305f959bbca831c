"""Runs a model with and without ioattn.patch()."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import ioattn
from accuracy import assert_no_faults, rule_fault
from ioattn._native import _core


@contextmanager
def patched():
    """A patch, whose count of served calls must be that of the library's forward passes."""
    with mock.patch.object(_core, "forward", wraps=_core.forward) as spy, ioattn.patch() as patch:
        yield patch
    assert patch.served == spy.call_count


def results_of(model, call, inputs):
    """The outputs and, in training, all the parameters' gradients as one vector."""
    with torch.set_grad_enabled(model.training):
        outputs = [x for x in tree_leaves(call(model, *inputs)) if x is not None]
    outputs = [x.to_padded_tensor(0.0) if x.is_nested else x for x in outputs]
    results = [("out", x.detach()) for x in outputs]
    if model.training:
        loss = sum(x.sin().sum() for x in outputs)
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        results.append(("dq", torch.cat([x.flatten() for x in gradients])))
    return results


def check_model(
    model, *inputs, call=lambda model, *inputs: model(*inputs), patched_call=None, exact_on=None
):
    """Holds a patched float32 model to the accuracy rule, with the unpatched one as the yardstick.

    It returns the patch. `exact_on` names another device for the model in float64.
    """
    __tracebackhide__ = True
    wide = tree_map(lambda x: x.to(exact_on, torch.float64) if x.is_floating_point() else x, inputs)
    exact = results_of(copy.deepcopy(model).to(exact_on, torch.float64), call, wide)
    plain = results_of(model, call, inputs)
    with patched() as patch:
        ours = results_of(model, patched_call or call, inputs)
    faults = []
    for (name, truth), (_, theirs), (_, actual) in zip(exact, plain, ours, strict=True):
        expected = truth.to(actual.device)
        assert expected.isfinite().all()
        faults.append(rule_fault(name, actual, expected, torch.float32, theirs - expected))
    assert_no_faults(faults)
    return patch
