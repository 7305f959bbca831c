"""Every private name of PyTorch's that ioattn uses, so that a new release can break only this file.

Importing the compiler takes a second, so its names are imported where they are needed.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_dispatch_mode,
    _len_torch_dispatch_stack,
)
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., object])

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"

assert_on_device: Callable[[Tensor, str], None] = torch._assert_async
assume: Callable[[bool], None] = torch._check
hidden_from_compiler = _disable_dynamo
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_batched_tensor = torch._C._functorch.is_batchedtensor
is_zero_tensor = Tensor._is_zerotensor
share_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
unwrap_if_dead = torch._C._functorch.unwrap_if_dead
_is_tracing = torch._C._is_tracing

# These are the functions that ioattn.patch replaces.
pytorch_sdpa: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
pytorch_multi_head_attention = torch.nn.functional.multi_head_attention_forward
pytorch_fast_attention: Callable[..., tuple[Tensor, Tensor]] = torch._native_multi_head_attention
pytorch_encoder_layer: Callable[..., Tensor] = torch._transformer_encoder_layer_fwd


def dispatched() -> bool:
    """Whether anything intercepts operators. The dispatcher costs microseconds, so a call that
    nothing intercepts goes round it."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def traced() -> bool:
    """Whether calls are dispatched for more than a mode that only watches, as FlopCounterMode does.

    Such a mode may span just one of a checkpoint's two forward passes, so it must not change what a
    call saves for backward.
    """
    return (
        is_compiling()
        or _are_functorch_transforms_active()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or any(_get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    )


def transformed() -> bool:
    """Whether this runs under torch.func, which needs an autograd.Function around an operator. The
    compiler cannot trace that, but vmap alone does without it."""
    if not _are_functorch_transforms_active():
        return False
    if not is_compiling():
        return True
    if _under_func_derivative():
        torch._dynamo.graph_break(msg="ioattn runs eagerly under torch.func.grad and jvp")
    return False


def jit_tracing() -> bool:
    return not is_dynamo_compiling() and _is_tracing()


def is_recording() -> bool:
    """Whether this call is becoming a graph, which will later run on other values."""
    if is_compiling() or jit_tracing():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def carries_tangents() -> bool:
    """Whether an operator's inputs may have tangents that no autograd.Function has taken over."""
    return in_forward_mode() and torch._C._is_fwd_grad_enabled()


def forward_mode_enabled() -> Any:
    """A context. PyTorch switches that mode off inside a jvp, for the outer transforms too."""
    return forward_ad._set_fwd_grad_enabled(True)


def honouring_no_grad(results: Sequence[Any]) -> tuple[Any, ...]:
    """Takes an autograd.Function's results. torch.func records one for its outer levels even under
    no_grad, and only a built-in operator ends that graph."""
    if torch.is_grad_enabled() or not _are_functorch_transforms_active():
        return tuple(results)
    with forward_mode_enabled():
        return tuple(None if x is None else x.clone() for x in results)


def constant_result(function: _Function) -> _Function:
    """This is torch.compiler.assume_constant_result, without the import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def _under_func_derivative() -> bool:
    layers, kinds = torch._C._functorch.get_interpreter_stack(), torch._C._functorch.TransformType
    return any(layer.key() in (kinds.Grad, kinds.Jvp) for layer in layers)


@constant_result
def exporting() -> bool:
    """In PyTorch 2.11, torch.compile takes is_exporting() for True where it traces that call."""
    return torch.compiler.is_exporting()


def is_stand_in(tensor: Tensor) -> bool:
    """Whether its class is one of those on which PyTorch traces plain tensors."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def is_dtensor(value: object) -> bool:
    """Importing its module takes a second, and whoever holds a DTensor has done so."""
    if type(value) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(value, DTensor)


def is_plain_shard(placement: Any) -> bool:
    """Whether it gives each rank one run of an axis, as a strided shard does not."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return isinstance(placement, Shard) and not isinstance(placement, _StridedShard)


def is_collective_result(value: object) -> bool:
    """Whether it comes from a functional collective, which may not have finished."""
    if "torch.distributed._functional_collectives" not in sys.modules:
        return False
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return isinstance(value, AsyncCollectiveTensor)


class Awaited(Function):
    """The plain tensor inside a collective's result. Its own `wait` would lose the gradient."""

    @staticmethod
    def forward(ctx: Any, result: Any) -> Any:
        return result.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def keep_in_graphs(operator: Any) -> None:
    """Keeps the compiler from dropping an operator that has no result. An ordered effect would do
    that too, but breaks the gradients of torch.cond and of nested compile regions."""
    torch.fx.node.has_side_effect(operator)
    torch.fx.node.has_side_effect(operator.default)


def script_as(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Makes TorchScript compile `original` where it meets `replacement`."""
    builtins: Any = torch.jit._builtins
    if operator := builtins._find_builtin(original):
        builtins._register_builtin(replacement, operator)
    else:
        vars(replacement)["__prepare_scriptable__"] = lambda: original


@contextmanager
def untraced() -> Iterator[None]:
    """Tensors that are made inside are real, even while a program is traced or transformed."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def call_with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Lets `function` change Python's state, which the compiler forbids inside a checkpoint."""
    call = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return call(function, *arguments)


def raw_apply(function: type[Function]) -> Callable[..., Any]:
    """Function.apply, without the microseconds that it spends on serving torch.func."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


def version_of(tensor: Tensor) -> int | None:
    """It grows with each write in place. A tensor that was made in inference mode has none.

    Inside torch.compile it counts the writes of the graph that is being traced.
    """
    if is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        version: int | None = None
        comptime(_load_version)
        return version
    return None if tensor.is_inference() else tensor._version


def _load_version(context: Any) -> None:
    """Sets `version` in `version_of`, from the stand-in on which Dynamo runs each operator."""
    _set_local(context, "version", version_of(context.get_local("tensor").as_fake()))


def made_in_this_graph(value: object) -> bool:
    """Whether torch.compile is tracing, and its graph makes `value` anew in each run."""
    made = False
    if is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_load_made)
    return made


def _load_made(context: Any) -> None:
    """Sets `made` in `made_in_this_graph`. Dynamo has a source for all that comes from outside."""
    _set_local(context, "made", _tracer_of(context).symbolic_locals["value"].source is None)


def _set_local(context: Any, name: str, constant: object) -> None:
    from torch._dynamo.variables import ConstantVariable

    _tracer_of(context).symbolic_locals[name] = ConstantVariable.create(constant)


def _tracer_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def unbacked_size() -> Any:
    """Makes a size that depends on values, for an operator's fake. Unlike those of nonzero() and
    new_dynamic_size(), it breaks no graph by default."""
    context: Any = torch.library.get_ctx()
    return context._shape_env.create_unbacked_symint()


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def custom_operator_name(function: Any) -> str | None:
    """Such as "library::name", if `function` is an operator that does not come with PyTorch."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    name: str = function._qualified_op_name
    return None if name.startswith("aten::") else name


def after_outermost_trace(tracer: Any, action: Callable[[Any, Any], None]) -> None:
    """Calls action(graph, owner) once the graph is complete that `tracer` or a tracer around it
    makes. The module `owner` holds that graph's subgraphs."""
    from torch.fx.experimental import proxy_tensor

    make_fx = proxy_tensor._CURRENT_MAKE_FX_TRACER
    while make_fx is not None and make_fx.parent_tracer is not None:
        make_fx = make_fx.parent_tracer
        tracer = make_fx.fx_tracer
    graph = tracer.graph
    create_node = graph.create_node
    if getattr(create_node, "action", None) is action:
        return

    def create_and_act(kind: str, *arguments: Any, **keywords: Any) -> Any:
        node = create_node(kind, *arguments, **keywords)
        if kind == "output":
            vars(graph).pop("create_node", None)
            action(graph, tracer.root)
        return node

    vars(create_and_act)["action"] = action
    graph.create_node = create_and_act


def has_backward_pass(graph: torch.fx.Graph) -> bool:
    """Whether it holds both passes, for the compiler to divide."""
    return any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder"))


def tracing_control_flow_backward() -> bool:
    """Whether autograd is making the backward graph of an uncompiled torch.cond or its like."""
    if torch._C._current_graph_task_id() == -1 or torch._guards.TracingContext.try_get():
        return False
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "materialize_as_graph" for frame, _ in frames)


def honour_saves(graph: torch.fx.Graph, owner: torch.nn.Module) -> None:
    """A memory budget of exactly 0 overrides the marks of values that must be saved, so this gives
    `graph` the next larger one."""
    from torch._functorch import config

    least = sys.float_info.min
    if config.activation_memory_budget == 0:
        graph.find_nodes(op="placeholder")[-1].meta["memory_budget"] = least
    # Later releases let a program annotate nodes with a budget, on which all subgraphs must agree.
    key = getattr(torch.fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    subgraphs = [each.graph for each in owner.modules() if isinstance(each, torch.fx.GraphModule)]
    for node in (node for each in (graph, *subgraphs) for node in each.nodes):
        if node.meta.get("custom", {}).get(key) == 0:
            node.meta["custom"] = node.meta["custom"] | {key: least}


def unregister(library: torch.library.Library) -> None:
    library._destroy()  # type: ignore[no-untyped-call]


def ragged_axis(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest, if the tensor has them at hand."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def nested_lengths(strided: Tensor) -> list[int]:
    """Those of a nested tensor's entries, which the host holds."""
    return [shape[0] for shape in strided._nested_tensor_size().tolist()]


def nested_like(strided: Tensor, values: Tensor) -> Tensor:
    """Views contiguous `values` in the shape of a contiguous nested tensor."""
    sizes, strides = strided._nested_tensor_size(), strided._nested_tensor_strides()
    offsets = strided._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(values.flatten(), sizes, strides, offsets)


def captured(function: Any, name: str) -> Any:
    """Reads a variable that `function` has captured, inside torch.compile too."""
    index = function.__code__.co_freevars.index(name)
    value = None
    if is_dynamo_compiling() and not _COMPILER_READS_CLOSURES:
        from torch._dynamo.comptime import comptime

        comptime(_load_value)
    return function.__closure__[index].cell_contents if value is None else value


def _load_value(context: Any) -> None:
    """Sets `value` in `captured`, from Dynamo's record of a function made while it traces."""
    tracer = _tracer_of(context)
    variables = tracer.symbolic_locals
    cells = getattr(variables["function"], "closure", None)
    if cells is not None:
        cell = cells.items[variables["index"].as_python_constant()]
        variables["value"] = tracer.output.side_effects.load_cell(cell)


# The rest serve the benchmarks alone.


def aten_efficient_attention_forward() -> Any:
    return torch.ops.aten._efficient_attention_forward.default


def aten_flash_attention_forward() -> Any:
    return torch.ops.aten._flash_attention_forward.default


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def memory_events(profile: Any) -> list[Any]:
    return [event for event in profile.kineto_results.events() if event.name() == "[memory]"]


def keep_saved_buffers() -> None:
    """Lets a compiled backward pass run more than once."""
    from torch._functorch import config

    config.donated_buffer = False


def lower_to_instruction(operator: Any, ptx: str) -> None:
    """Makes Inductor compile an operator on one float as one PTX instruction."""
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    def instruction(x: Any) -> Any:
        return ops.inline_asm_elementwise(x, asm=ptx, constraints="=f,f")

    register_lowering(operator)(make_pointwise(instruction))  # type: ignore[no-untyped-call]
