"""What Dynamo has recorded about the nodes of a graph."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

# Of calls that write to an operand, those whose names do not say so.
_WRITERS = {"setitem", "__setitem__", "batch_norm", "instance_norm"}
# These change a tensor's shape or its place in autograd, and so what Dynamo has recorded for all earlier uses.
RESHAPERS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_", "resize_as_", "set_"}
RESHAPERS |= {"as_strided_", "requires_grad_", "detach_"}
GRAD_MODE = "fuse8_grad_mode"  # in the meta of each call, if the graph changes that mode
IN_PLACE_OPERATORS = {operator.iadd: "add", operator.isub: "sub", operator.imul: "mul", operator.itruediv: "div"}


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def ancestors(node: fx.Node, counts: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Those that count, and that it reaches through such."""
    found: set[fx.Node] = set()
    stack = [node]
    while stack:
        fresh = [each for each in stack.pop().all_input_nodes if each not in found and counts(each)]
        found.update(fresh)
        stack += fresh
    return found


def tensors_of(node: fx.Node) -> Iterator[Tensor]:
    value = example(node)
    return (each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor))


def is_plain(tensor: Tensor) -> bool:
    """Not a subclass such as a DTensor, and not under a transform such as vmap."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided and not is_wrapped


def storages(node: fx.Node) -> set[int]:
    return {each.untyped_storage()._cdata for each in tensors_of(node) if is_plain(each)}


def is_view(node: fx.Node) -> bool:
    """Whether it shares memory with an operand. An item of several new results does not."""
    if node.target is operator.getitem and not isinstance(example(node.args[0]), Tensor):
        return is_view(node.args[0])
    return any(storages(node) & storages(each) for each in node.all_input_nodes)


def is_param(node: fx.Node) -> bool:
    return not is_call(node) and isinstance(example(node), torch.nn.Parameter)


def needs_gradient(node: fx.Node) -> bool:
    """A view that is made without gradients says that it needs one, and so does what a later write gives one."""
    returns_operand = any(example(node) is example(each) for each in node.all_input_nodes)
    return (node.meta.get(GRAD_MODE, True) or returns_operand) and any(each.requires_grad for each in tensors_of(node))


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    is_operator = getattr(operator, name, None) is node.target
    by_name = name.strip("_") in {
        "iadd",
        "isub",
        "imul",
        "itruediv",
        "ifloordiv",
        "imod",
        "ipow",
        "iand",
        "ior",
        "ixor",
    }
    return by_name or (name.endswith("_") and not name.endswith("__") and not is_operator) or _says_inplace(node)


def _says_inplace(node: fx.Node) -> bool:
    """An activation or a dropout takes that flag by name or by position, and then returns its operand."""
    returns_operand = bool(node.args) and isinstance(node.args[0], fx.Node) and example(node) is example(node.args[0])
    return bool(node.kwargs.get("inplace")) or (returns_operand and len(node.args) > 1 and node.args[-1] is True)


def written(node: fx.Node) -> set[int]:
    """The storages that it may write to. Code from outside PyTorch's own functions may write to any that it gets."""
    if not is_call(node):
        return set()
    is_known = node.op == "call_method" or (
        node.op == "call_function"
        and not isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
        and str(getattr(node.target, "__module__", "")).split(".")[0] in ("torch", "_operator", "builtins", "math")
    )
    targets: list[fx.Node] = []
    renormalizes = name_of(node).startswith("embedding") and any(node.args[3:4] or [node.kwargs.get("max_norm")])
    if not is_known or renormalizes or name_of(node) in _WRITERS:
        targets = node.all_input_nodes
    else:
        fx.node.map_arg((node.args[:1] if is_in_place(node) else (), node.kwargs.get("out")), targets.append)
    return set().union(*map(storages, targets))
