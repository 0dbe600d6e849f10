"""Finds the largest groups of a graph's nodes that can each be one spec.

What stays in PyTorch keeps its place and its order. A covered node waits, with all the others, until something outside
needs one of them or could change what they read.
"""

import dataclasses

import torch
from torch import fx
from torch.autograd import forward_ad

from .linears import find_wide_linears, is_worth_a_part
from .nodes import RESHAPERS, ancestors, example, is_call, is_in_place, is_view, name_of, storages, tensors_of, written
from .translate import why_not

# Calls that give no tensor, and yet do nothing that a part depends on. Each node has its own types and grad mode.
_HARMLESS = (
    "_log_api_usage_once",
    "_assert",
    "_check",
    "_enter_autocast",
    "_exit_autocast",
    "_set_grad_enabled",
    "getitem",
)
_ALONE = "no linear or attention is next to it"


@dataclasses.dataclass
class Group:
    nodes: list[fx.Node]
    before: fx.Node  # where it runs
    wide: dict[fx.Node, str]


def _touched(node: fx.Node) -> set[int]:
    return storages(node).union(*map(storages, node.all_input_nodes))


def _find_reasons(calls: list[fx.Node]) -> dict[fx.Node, str]:
    changed = set[int]().union(*map(written, calls))
    reshaped = set[int]().union(*(written(each) for each in calls if name_of(each) in RESHAPERS))
    if forward_ad._current_level >= 0 or any(name_of(each) == "_enter_dual_level" for each in calls):
        return dict.fromkeys(calls, "forward-mode differentiation is on")
    left: dict[fx.Node, str] = {}
    covered: set[fx.Node] = set()
    for node in calls:
        if is_in_place(node):
            left[node] = "it writes to a tensor that others can see"
        elif _touched(node) & reshaped or (storages(node) & changed and is_view(node)):
            left[node] = "the graph writes to the tensor that it looks at"
        elif reason := why_not(node, covered):
            left[node] = reason
        else:
            covered.add(node)
    return left


def _switches_context(node: fx.Node) -> bool:
    gives_value = any(True for _ in tensors_of(node)) or isinstance(
        example(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size
    )
    return is_call(node) and not gives_value and not name_of(node).startswith(_HARMLESS)


def _sweep(graph: fx.Graph, left: dict[fx.Node, str]) -> list[tuple[list[fx.Node], fx.Node]]:
    groups = []
    waiting: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if is_call(node) and node not in left:
            waiting[node] = None
            continue
        writes = written(node)
        ends_all = (
            node.op == "output"
            or _switches_context(node)
            or (writes and any(writes & _touched(each) for each in waiting))
        )
        needed = set(waiting) if ends_all else ancestors(node, waiting.__contains__)
        if any(map(is_worth_a_part, needed)):
            groups.append((list(waiting), node))
            waiting = {}
        else:
            left.update(dict.fromkeys(needed, _ALONE))
            waiting = {each: None for each in waiting if each not in needed}
    return groups


def partition(graph: fx.Graph) -> tuple[list[Group], dict[fx.Node, str]]:
    """The groups, and the reason for each call that is in none."""
    calls = [node for node in graph.nodes if is_call(node)]
    left, wide = _find_reasons(calls), find_wide_linears(calls)
    while True:
        count, groups = len(left), _sweep(graph, left)
        for node in calls:  # an item goes where the call that gave it goes
            if node not in left and any(
                each in left and not isinstance(example(each), torch.Tensor) and any(True for _ in tensors_of(each))
                for each in node.all_input_nodes
            ):
                left[node] = _ALONE
        if len(left) == count:
            return [Group(nodes, before, wide) for nodes, before in groups], left
