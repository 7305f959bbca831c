"""Keeps torch.compile from drawing a dropout seed a second time, for the backward pass.

To save memory the compiler recomputes parts of the forward graph, and under an
activation_memory_budget below 1 it counts random operators among them. So once a graph that takes a
seed is complete, the draws behind that seed are marked as values to be saved, whoever made them.
The marks count only in the outermost graph, to which the draws of nested regions therefore move.
"""

from collections.abc import Iterator
from operator import getitem
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_slot
from torch.nn import Module
from torch.utils.checkpoint import CheckpointPolicy

from ioattn._ops.regions import bodies_of, hoist_draws, is_draw, is_region, operands_of
from ioattn._torch import (
    after_outermost_trace,
    argument_names,
    has_backward_pass,
    honour_saves,
    tracing_control_flow_backward,
    tree_leaves,
)

#: The key in a node's meta which says that an operator takes the node as its seed.
_SEED = "ioattn_seed"


def save_seeds_of(operator: Any) -> None:
    """`operator` has an argument called dropout_seed."""
    operator.register_torch_dispatch(ProxyTorchDispatchMode, _trace)


def _trace(
    mode: ProxyTorchDispatchMode, operator: Any, types: Any, arguments: Any, keywords: Any
) -> Any:
    results = mode.__torch_dispatch__(operator, types, arguments, keywords)
    seed = dict(zip(argument_names(operator), arguments, strict=False))["dropout_seed"]
    slot = None if seed is None else get_proxy_slot(seed, mode.tracer, None)
    if slot is not None:
        slot.proxy.node.meta[_SEED] = True
        after_outermost_trace(mode.tracer, _save_draws)
    return results


def _save_draws(graph: Graph, owner: Module) -> None:
    if not has_backward_pass(graph):
        if tracing_control_flow_backward() and _draws(graph, owner):
            _refuse("a branch or a loop")
        return
    hoist_draws(graph, owner, {})
    draws = _draws(graph, owner)
    for draw in draws:
        draw.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if draws:
        honour_saves(graph, owner)


def _refuse(place: object) -> NoReturn:
    raise NotImplementedError(
        f"dropout's seed is drawn inside {place}, whose backward pass may draw another. Draw it"
        " outside, as torch.randint(2**62, (2,), device=q.device), and pass it in as dropout_seed"
    )


def _draws(graph: Graph, owner: Module) -> list[Node]:
    return [node for node in _sources(list(_seeds(graph, owner)), owner) if is_draw(node)]


def _seeds(graph: Graph, owner: Module) -> Iterator[Node]:
    """The nodes of `graph` that serve as seeds, in it or in its subgraphs."""
    for node in graph.nodes:
        if _SEED in node.meta:
            yield node
        for body in bodies_of(node, owner):
            yield from _operands_behind(list(_seeds(body.graph, body)), node, body)


def _sources(nodes: list[Node], owner: Module) -> Iterator[Node]:
    """The nearest draws and inputs on which `nodes` depend."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        call: Any = node.args[0] if node.target is getitem else None
        if is_draw(node) or node.op == "placeholder":
            yield node
        elif call is not None and (bodies := bodies_of(call, owner)):
            index: Any = node.args[1]
            for body in bodies:
                results = tree_leaves(body.graph.output_node().args)[index : index + 1]
                waiting += _operands_behind([x for x in results if isinstance(x, Node)], call, body)
        else:
            waiting += node.all_input_nodes


def _operands_behind(seeds: list[Node], call: Node, body: GraphModule) -> Iterator[Node]:
    """The operands of `call` on which these seeds in its `body` depend."""
    inputs = body.graph.find_nodes(op="placeholder")
    for source in _sources(seeds, body):
        if is_draw(source):
            _refuse(call.target)
        if is_region(call):
            operands = [operands_of(call)[inputs.index(source)]]
        else:  # Each kind of control flow has its own order of operands.
            operands = [x for x in call.all_input_nodes if _is_like(x, source)]
        yield from (operand for operand in operands if isinstance(operand, Node))


def _is_like(operand: Node, source: Node) -> bool:
    outer, inner = operand.meta.get("val"), source.meta.get("val")
    return isinstance(outer, Tensor) and isinstance(inner, Tensor) and outer.dtype == inner.dtype
