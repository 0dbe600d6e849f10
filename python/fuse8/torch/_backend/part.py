"""Puts a call of a spec in the place of a group of nodes."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Error
from .._caller import Caller
from .._ops import run
from .._program import find_program, program
from .linears import is_linear
from .nodes import example, is_view
from .normalize import size_node
from .partition import Group
from .report import GraphReport
from .sizes import size_of
from .spec import Unsupported, require
from .table import find_rule
from .translate import Translation


class Part(torch.nn.Module):
    """Takes the inputs, the dims that those do not show, and the params."""

    def __init__(self, key: str, results: list[tuple[list[int] | None, torch.dtype, bool]]) -> None:
        super().__init__()
        self.key, self._results, self._caller = key, results, Caller()
        self._needs_gradients = any(needs_gradient for _, _, needs_gradient in results)
        self._states = WeakIdKeyDictionary()

    def _state(self, params: list[Tensor]) -> Tensor | None:
        """Modules of one class share their compiled code, so each FP8 state goes with a param."""
        if not (size := find_program(self.key).state_size):
            return None
        owner = params[0] if params else self._caller.token
        if owner not in self._states:
            with torch.inference_mode(False):
                self._states[owner] = torch.zeros(size, dtype=torch.float32, device=self._device)
        state: Tensor = self._states[owner]
        return state

    def forward(self, inputs: list[Tensor], dims: list[int], params: list[Tensor]) -> list[Tensor]:
        self._device = (inputs or params)[0].device
        operands = [*inputs, *(torch.empty(size, dtype=torch.int32, device=self._device) for size in dims), *params]
        with torch.set_grad_enabled(self._needs_gradients):
            results = run(self.key, self._caller, operands, self._state(params), training=True)
            for at, (order, dtype, needs_gradient) in enumerate(self._results):
                result = results[at] if order is None else results[at].permute(order)
                results[at] = result if needs_gradient else result.detach().to(dtype)
        return results


def _memory_order(tensor: Tensor) -> list[int]:
    """A later `view` counts on the strides that PyTorch would have given."""
    if torch._prims_common.is_contiguous_or_false(tensor):
        return list(range(tensor.dim()))
    hints = tensor.fake_mode.shape_env.backed_var_to_val if tensor.fake_mode.shape_env else {}
    strides = [size if isinstance(size := size_of(each), int) else size.xreplace(hints) for each in tensor.stride()]
    require(all(isinstance(each, int) or each.is_number for each in strides), "its strides depend on the data")
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _find_ends(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node], list[fx.Node]]:
    """The nodes that are results; the views that PyTorch makes again, so that they alias as before; those in the spec."""
    members, views, results, live = set(nodes), {}, {}, set[fx.Node]()
    for node in reversed(nodes):
        if any(user not in members or user in views for user in node.users):
            (views if is_view(node) else results)[node] = None
        if node in results or not live.isdisjoint(node.users):
            live.add(node)
    return list(results)[::-1], list(views)[::-1], [node for node in nodes if node in live]


def replace_with_part(
    module: fx.GraphModule, group: Group, options: dict[str, Any], left: dict[fx.Node, str], report: GraphReport
) -> None:
    graph, (results, views, live) = module.graph, _find_ends(group.nodes)
    if not results:
        return
    uses_fp8 = options["recipe"] != "none" or options.get("precision")
    translation = Translation([node for node in live if uses_fp8 and is_linear(node) and node not in group.wide])
    spec, forms = translation.spec, []
    try:
        for node in live:
            translation.add(node, find_rule(node.target))
        for node in results:
            value = example(node)
            order = _memory_order(value)
            spec.add_result(translation.values[node].permute(order))
            undo = None if order == sorted(order) else sorted(order, key=order.__getitem__)
            forms.append((undo, value.dtype, value.requires_grad))
        text, unseen = translation.finish(results[0])
        with graph.inserting_before(group.before):
            dims = [size_node(graph, dim) for dim in unseen]
        require(None not in dims, "a size follows from none of the graph's arguments")
        trains = spec.has_dropout or any(example(node).requires_grad for node in results)
        key = program(text, **options, mode="train" if trains else "infer")
    except (Unsupported, Error) as problem:
        warnings.warn(f"fuse8 leaves {len(live)} ops to PyTorch: {problem}", stacklevel=1)
        left.update(dict.fromkeys(group.nodes, str(problem).splitlines()[0]))
        return
    report.add_part(text, live, group.wide, options)
    name = f"fuse8_part_{results[0].name}"
    module.add_submodule(name, Part(key, forms))
    inputs, params = (
        [translation.sources[each] for each in names if each in translation.sources]
        for names in (spec.inputs, spec.params)
    )
    with graph.inserting_before(group.before):
        call = graph.call_module(name, (inputs, dims, params))
        for at, node in enumerate(results):
            item = graph.call_function(operator.getitem, (call, at))
            item.meta["example_value"] = example(node)
            node.replace_all_uses_with(item)
    for view in views:
        group.before.prepend(view)
    for node in reversed(group.nodes):
        if not node.users:
            graph.erase_node(node)
