"""Which of a graph's products are linears, and which of those stay out of FP8."""

import operator
from collections.abc import Iterable

from torch import Tensor, fx

from .nodes import example, is_call, is_param, is_view, name_of
from .sizes import shape_of
from .table import RULES

_CHOOSERS = {"topk", "argmax", "argsort", "sort", "multinomial", "gumbel_softmax"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}


def _is_weight(node: object) -> bool:
    while isinstance(node, fx.Node) and is_call(node) and node.args and (is_view(node) or name_of(node) in _CASTS):
        node = node.args[0]
    return isinstance(node, fx.Node) and is_param(node)


def is_linear(node: fx.Node) -> bool:
    rule = RULES.get(node.target)
    if not rule or rule.weight is None:
        return False
    weight = node.args[rule.weight] if len(node.args) > rule.weight else None
    return rule.is_worth_a_part or (_is_weight(weight) and example(weight).dim() == 2)


def is_worth_a_part(node: fx.Node) -> bool:
    rule = RULES.get(node.target)
    return bool(rule and rule.is_worth_a_part) or is_linear(node)


def _joins_residual(node: fx.Node) -> bool:
    """A sum of two computed tensors of one shape. A graph that ends so is a block of a model, and has no head."""
    shapes = [shape_of(example(each)) for each in node.all_input_nodes if isinstance(example(each), Tensor)]
    is_sum = node.target is operator.iadd or name_of(node) in ("add", "add_")
    return is_sum and len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) > 1


def find_wide_linears(nodes: Iterable[fx.Node]) -> dict[fx.Node, str]:
    """A head leads to no other layer, and a router to a choice. Each comes with what it is."""
    goes_on: set[fx.Node] = set()
    chooses: set[fx.Node] = set()
    wide = {}
    for node in reversed(list(nodes)):
        is_layer = is_worth_a_part(node) or "conv" in name_of(node) or name_of(node) == "_checkpoint"
        if is_linear(node) and goes_on.isdisjoint(node.users):
            wide[node] = "an output head"
        elif is_linear(node) and not chooses.isdisjoint(node.users):
            wide[node] = "a router"
        if is_layer or _joins_residual(node) or not goes_on.isdisjoint(node.users):
            goes_on.add(node)
        is_choice = name_of(node) in _CHOOSERS or (name_of(node) == "max" and isinstance(example(node), tuple))
        if is_choice or not (is_layer or _joins_residual(node) or chooses.isdisjoint(node.users)):
            chooses.add(node)
    return wide
