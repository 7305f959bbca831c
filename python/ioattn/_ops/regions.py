"""Moves small random draws out of torch.compiler.nested_compile_region, as further operands.

The compiler takes a region for a pure function of its operands, and so feels free to run it again.
A region's backward call even has a second copy of the forward graph, with draws of its own. Both
calls get the same values here, which makes them pure as far as a seed is concerned.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

#: No larger draw is moved, since it would then take memory. A seed has two elements.
_MOST_ELEMENTS = 1024
#: For each body, the draws that have left it, as nodes of a graph of their own.
_Taken = dict[GraphModule, list[Node]]


def is_draw(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_region(node: Node) -> bool:
    return node.op == "call_function" and str(node.target) == "invoke_subgraph"


def operands_of(region: Node) -> tuple[Any, ...]:
    """Its first two arguments are its body and its name."""
    return region.args[2:]


def bodies_of(node: Node, owner: Module) -> list[GraphModule]:
    """The subgraphs that `node` calls, as a region, a branch or a loop does."""
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    return [body for name in names if isinstance(body := getattr(owner, name, None), GraphModule)]


def hoist_draws(graph: Graph, owner: Module, taken: _Taken) -> None:
    """Gives each region that `graph` calls its draws as its first operands."""
    forwards: dict[Node, list[Node]] = {}
    for call in [node for node in graph.nodes if is_region(node)]:
        (body,) = bodies_of(call, owner)
        is_backward = str(call.args[1]).startswith("bw_")
        draws = _draws_of_forward(call, forwards) if is_backward else []
        if body not in taken:
            hoist_draws(body.graph, body, taken)
            taken[body] = _take_draws(body, len(draws) if is_backward else None)
        if not is_backward:
            with graph.inserting_before(call):
                draws = forwards[call] = _copy(taken[body], graph)
            for node in _with_ancestors(draws):
                node.meta["custom"] = _annotations(call)
        _prepend(call, draws)


def _draws_of_forward(backward: Node, forwards: dict[Node, list[Node]]) -> list[Node]:
    """It pairs the calls as the compiler will: by their number or, where PyTorch gives them none,
    in reverse order."""
    number = backward.meta.get("custom", {}).get("call_id")
    name = str(backward.args[1]).removeprefix("bw_").rpartition("_")[0]
    for call in reversed(forwards):
        if call.args[1] == f"fw_{name}" and call.meta.get("custom", {}).get("call_id") == number:
            return forwards.pop(call) if number is None else forwards[call]
    return []


def _annotations(call: Node) -> dict[str, Any]:
    """The user's annotations, such as a memory budget, must cover the nodes that precede it too."""
    own = "call_id", "nested_region_config"
    return {name: value for name, value in call.meta.get("custom", {}).items() if name not in own}


def _take_draws(body: GraphModule, count: int | None) -> list[Node]:
    """Turns the first `count` draws that can move into inputs, and returns copies of them."""
    graph = body.graph
    draws = [node for node in graph.nodes if is_draw(node) and _can_move(node)][:count]
    copies = _copy(draws, Graph())
    for draw in reversed(draws):
        with graph.inserting_before():
            given = graph.placeholder(f"{draw.name}_given")
        given.meta = {name: value for name, value in draw.meta.items() if name != "recompute"}
        draw.replace_all_uses_with(given)
        graph.erase_node(draw)
    body.recompile()
    return copies


def _can_move(draw: Node) -> bool:
    """Whether it is small, and needs nothing that the region is given."""
    value = draw.meta.get("val")
    size = value.numel() if isinstance(value, Tensor) else None
    small = type(size) is int and size <= _MOST_ELEMENTS
    return small and all(node.op == "call_function" for node in _with_ancestors([draw]))


def _with_ancestors(nodes: list[Node]) -> list[Node]:
    """In the order of their graph."""
    waiting, seen = list(nodes), set(nodes)
    while waiting:
        parents = set(waiting.pop().all_input_nodes) - seen
        seen |= parents
        waiting += parents
    return sorted(seen)


def _copy(draws: list[Node], graph: Graph) -> list[Node]:
    copies: dict[Node, Node] = {}
    for node in _with_ancestors(draws):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return [copies[draw] for draw in draws]


def _prepend(call: Node, draws: list[Node]) -> None:
    call.args = (*call.args[:2], *draws, *operands_of(call))
    # Inductor reads the operands' strides from this second list.
    if "eager_input_vals" in call.meta:
        values, keywords = call.meta["eager_input_vals"]
        added = [draw.meta["val"] for draw in draws]
        call.meta["eager_input_vals"] = (*values[:2], *added, *values[2:]), keywords
