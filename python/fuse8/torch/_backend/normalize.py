"""Rewrites that change no result, and leave a graph with fewer reasons to be cut."""

import collections
import functools
import operator

import sympy
import torch
from torch import Tensor, fx

from .nodes import (
    GRAD_MODE,
    IN_PLACE_OPERATORS,
    RESHAPERS,
    example,
    is_call,
    is_in_place,
    name_of,
    storages,
    tensors_of,
)
from .sizes import shape_of, size_of
from .table import RULES


def _find_symbols(graph: fx.Graph) -> dict[sympy.Symbol, tuple[fx.Node, int | None]]:
    """For each, an argument of the graph that has it, and along which axis."""
    found: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = example(node)
        for axis, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt):
                found.setdefault(size.node.expr, (node, axis))
    return found


def size_node(graph: fx.Graph, size: "int | sympy.Expr") -> "fx.Node | int | None":
    """Computes a polynomial from the graph's arguments, at the present place. None if it is no such thing."""
    if isinstance(size, int | sympy.Integer):
        return int(size)
    symbols = _find_symbols(graph)
    if size in symbols:
        node, axis = symbols[size]
        return node if axis is None else graph.call_method("size", (node, axis))
    if not (size.is_Add or size.is_Mul) or None in (parts := [size_node(graph, each) for each in size.args]):
        return None
    combine = operator.add if size.is_Add else operator.mul
    return functools.reduce(lambda a, b: graph.call_function(combine, (a, b)), parts)


def _detach_sizes(graph: fx.Graph) -> None:
    """A size that is read from a tensor would make that tensor a result of its part."""
    made: dict[object, fx.Node | int | None] = {}
    calls = [node for node in graph.nodes if node.op != "placeholder"]

    def from_arguments(value: "int | torch.SymInt") -> "fx.Node | int | None":
        if (size := size_of(value)) not in made:
            with graph.inserting_before(calls[0]):
                made[size] = found = size_node(graph, size)
            if isinstance(found, fx.Node):
                found.meta.setdefault("example_value", value)
        return made[size]

    queries = [node for node in calls if is_call(node) and isinstance(example(node), torch.SymInt | torch.Size)]
    for node in reversed(queries):
        value = example(node)
        if node.users and isinstance(value, torch.SymInt) and (found := from_arguments(value)) is not None:
            for user in list(node.users):
                user.args, user.kwargs = fx.node.map_arg(
                    (user.args, user.kwargs), lambda each, old=node, new=found: new if each is old else each
                )
        elif node.users and isinstance(value, torch.Size) and None not in (sizes := list(map(from_arguments, value))):
            node.op, node.target, node.args, node.kwargs = "call_function", torch.Size, (sizes,), {}
    for node in reversed(queries):
        if not node.users:
            graph.erase_node(node)


def _out_of_place(node: fx.Node) -> tuple[str, object, tuple[object, ...], dict[str, object]]:
    if node.target in IN_PLACE_OPERATORS:
        return "call_method", IN_PLACE_OPERATORS[node.target], node.args, {}
    if name_of(node).endswith("_"):
        return "call_method", name_of(node)[:-1], node.args, dict(node.kwargs)
    arguments = node.args if "inplace" in node.kwargs else node.args[:-1]
    return node.op, node.target, arguments, {name: each for name, each in node.kwargs.items() if name != "inplace"}


def _remove_private_writes(graph: fx.Graph) -> None:
    """`x += y` becomes `x = x + y` where the graph has made x, and nothing else looks at its memory."""
    holders = collections.defaultdict(list)
    for node in graph.nodes:
        for storage in storages(node):
            holders[storage].append(node)
    order = {node: at for at, node in enumerate(graph.nodes)}
    for maker, *writers in holders.values():
        value = example(maker)
        if not (writers and is_call(maker) and isinstance(value, Tensor) and value.is_floating_point()):
            continue
        if not all(is_in_place(each) and each.args[0] in (maker, *writers) for each in writers):
            continue
        is_unrecorded = value.requires_grad and not all(each.meta.get(GRAD_MODE, True) for each in writers)
        if is_unrecorded or any(name_of(each) in RESHAPERS for each in writers):
            continue
        calls = list(map(_out_of_place, writers))
        operands = (tensor for each in writers for operand in each.all_input_nodes for tensor in tensors_of(operand))
        promotes = any(each.dtype not in (value.dtype, torch.bool) for each in operands)
        if promotes or not all(RULES.get(target) for _, target, _, _ in calls):
            continue
        for writer, call in zip(writers, calls, strict=True):
            writer.op, writer.target, writer.args, writer.kwargs = call
        for earlier, writer in zip([maker, *writers], writers, strict=False):
            earlier.replace_all_uses_with(writer, lambda user, at=order[writer]: order[user] > at)
            with value.fake_mode:
                writer.meta["example_value"] = torch.empty_like(value).requires_grad_(value.requires_grad)


def _note_grad_modes(graph: fx.Graph) -> None:
    switches = [node for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    mode = torch.is_grad_enabled()
    for node in filter(is_call, graph.nodes if switches else ()):
        node.meta[GRAD_MODE] = mode = node.args[0] if node in switches else mode


def _respell(node: fx.Node) -> None:
    if node.target is operator.pow and not isinstance(node.args[0], fx.Node):
        node.target = torch.pow  # FX would print -1 ** x
    if (
        node.target is torch.cat and node.args and isinstance(node.args[0], list | tuple)
    ):  # a cache starts as an empty tensor
        parts = [each for each in node.args[0] if 0 not in shape_of(example(each)) or example(each).requires_grad]
        if parts and all(example(each).dtype == example(parts[0]).dtype for each in node.args[0]):
            node.update_arg(0, parts)


def normalize(graph: fx.Graph) -> None:
    _note_grad_modes(graph)
    for node in graph.nodes:
        _respell(node)
    _detach_sizes(graph)
    _remove_private_writes(graph)
