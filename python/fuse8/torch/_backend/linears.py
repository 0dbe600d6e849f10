"""Which of a graph's products are linears, and which of those stay out of FP8."""

from collections.abc import Iterable

from torch import Tensor, fx

from .nodes import ancestors, example, is_call, is_param, is_view, name_of
from .sizes import shape_of
from .table import RULES

_CHOOSERS = {"topk", "argmax", "argsort", "sort", "multinomial", "gumbel_softmax"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}


def _is_weight(node: object) -> bool:
    while isinstance(node, fx.Node) and is_call(node) and node.args and (is_view(node) or name_of(node) in _CASTS):
        node = node.args[0]
    return isinstance(node, fx.Node) and is_param(node)


def is_linear(node: fx.Node) -> bool:
    """A product by a weight, of those that take any two tensors. What is added to it comes first, and is no factor."""
    if not (rule := RULES.get(node.target)) or not rule.is_product:
        return False
    tensors = [each for each in node.all_input_nodes if isinstance(example(each), Tensor)]
    factors = tensors if name_of(node) == "einsum" else tensors[-1:]
    return rule.is_worth_a_part or any(_is_weight(each) and example(each).dim() > 1 for each in factors)


def is_worth_a_part(node: fx.Node) -> bool:
    rule = RULES.get(node.target)
    return bool(rule and rule.is_worth_a_part) or is_linear(node)


def _joins_residual(node: fx.Node) -> bool:
    """A sum of a tensor and of what was made from it. A graph that ends so is a block of a model, and has no head."""
    terms = [each for each in node.all_input_nodes if isinstance(example(each), Tensor)]
    if name_of(node) not in ("add", "add_", "iadd") or len(terms) != 2 or example(node).dim() < 2:
        return False
    earlier, later = sorted(terms)
    return shape_of(example(earlier)) == shape_of(example(later)) and earlier in ancestors(
        later, lambda each: each >= earlier
    )


def _chooses(node: fx.Node) -> bool:
    """The largest value alone is no choice, as in a softmax that is written out."""
    if name_of(node) == "max" and isinstance(example(node), tuple):
        return any(user.users and user.args[1:] in ((1,), ("indices",)) for user in node.users)
    return name_of(node) in _CHOOSERS


def find_wide_linears(nodes: Iterable[fx.Node]) -> dict[fx.Node, str]:
    """A head leads to no other layer, and a router to a choice. Each comes with what it is."""
    goes_on: set[fx.Node] = set()
    chooses: set[fx.Node] = set()
    wide = {}
    for node in reversed(list(nodes)):
        is_layer = is_worth_a_part(node) or "conv" in name_of(node) or name_of(node) == "_checkpoint"
        leads_on, leads_to_choice = not goes_on.isdisjoint(node.users), not chooses.isdisjoint(node.users)
        if is_linear(node) and (leads_to_choice or not leads_on):
            wide[node] = "a router" if leads_on else "an output head"
        if is_layer or leads_on or _joins_residual(node):
            goes_on.add(node)
        if _chooses(node) or (leads_to_choice and not is_layer and not _joins_residual(node)):
            chooses.add(node)
    return wide
