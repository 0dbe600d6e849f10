"""Applies the table of ops to a graph's nodes."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...errors import Error
from ...plan import compile_text
from . import rules_layers, rules_pointwise, rules_products, rules_shapes  # noqa: F401, as they fill the table
from .nodes import example, is_param, is_plain, needs_gradient, tensors_of
from .sizes import Size, shape_of, size_of
from .spec import Spec, Unsupported, require, type_of
from .table import RULES, Call, Rule
from .value import Value

SMALLEST_BOUND = 64
_signature = functools.cache(inspect.signature)


def _hint(node: fx.Node, size: Size) -> int | None:
    if isinstance(size, int):
        return size
    environment = next(
        each for source in (node, *node.all_input_nodes) for each in tensors_of(source)
    ).fake_mode.shape_env
    found = environment.replace(size).xreplace(environment.backed_var_to_val)
    return int(found) if found.is_number else None


class Translation:
    """Some nodes as a spec. Whatever else they read becomes an input or a param."""

    def __init__(self, may_be_fp8: Collection[fx.Node] = (), name_of: Callable[[fx.Node], str] = str) -> None:
        self.spec, self.values = Spec(), dict[fx.Node, Any]()
        self.sources: dict[str, fx.Node] = {}  # of the inputs and params, by name
        self.in_fp8: set[fx.Node] = set()
        self._may_be_fp8, self._name_of = may_be_fp8, name_of

    def _operand(self, node: fx.Node) -> Any:
        value = example(node)
        if node in self.values:
            return self.values[node]
        if isinstance(value, torch.SymFloat):
            require(value.node.has_hint(), "it takes a number that depends on the data")
            return float(value)  # Dynamo then guards it
        if isinstance(value, int | torch.SymInt):
            return size_of(value)
        if isinstance(value, torch.Size):
            return list(map(size_of, value))
        require(isinstance(value, Tensor), "an operand is no tensor and no size")
        declared = self.spec.declare_tensor(self._name_of(node), value, is_param(node))
        self.sources[declared.variable] = node
        needs_stop = declared.dtype != "i32" and not value.requires_grad and not declared.is_weight
        self.values[node] = self._stop_gradient(declared) if needs_stop else declared
        return self.values[node]

    def _stop_gradient(self, value: Value) -> Value:
        return self.spec.map(value, "stop_gradient({})".format)

    def add(self, node: fx.Node) -> None:
        def hint(size: Size) -> int:
            require((found := _hint(node, size)) is not None, "an index depends on the data")
            return found or 0

        write = RULES[node.target].write
        used = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
        call = Call(self.spec, example(node), hint, node in self._may_be_fp8, used)
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._operand)
        try:
            _signature(write).bind(call, *arguments, **keywords)
        except TypeError as problem:
            raise Unsupported(f"its rule takes other arguments: {problem}") from None
        linears_before, result = self.spec.fp8_linears, write(call, *arguments, **keywords)
        if self.spec.fp8_linears > linears_before:
            self.in_fp8.add(node)
        if isinstance(result, Value):
            require(result.shape == call.shape, "its sizes are no polynomials of its operands' sizes")
            if not needs_gradient(node) and any(map(needs_gradient, node.all_input_nodes)):
                result = self._stop_gradient(result)
        self.values[node] = result

    def finish(self, node: fx.Node) -> tuple[str, list[sympy.Expr]]:
        """The text, and the dims that need an input of their own, which come after the other inputs."""
        unseen = self.spec.unseen_dims()
        for dim in unseen:
            self.spec.declare("size", [dim], "i32")
        return self.spec.finish(
            lambda dim: max(1 << ((_hint(node, dim) or 1) - 1).bit_length(), SMALLEST_BOUND)
        ), unseen


@functools.lru_cache(1024)
def _complaint(spec: str) -> str | None:
    try:
        compile_text(spec, mode="train", target="cpu", recipe="none")
    except Error as problem:
        return str(problem).splitlines()[0].split("error: ")[-1]
    return None


def _check_tensors(node: fx.Node, rule: Rule) -> None:
    results = list(tensors_of(node))
    require(results, "it gives no tensor")
    for tensor in (*results, *(each for source in node.all_input_nodes for each in tensors_of(source))):
        require(is_plain(tensor), "it works on a subclass of tensor, or under a transform")
        require(tensor.device == results[0].device, "it moves between devices")
        require(0 not in shape_of(tensor), "a tensor is empty")
        type_of(tensor.dtype)
    require(results[0].device.type in ("cpu", "cuda"), f"it runs on {results[0].device.type}")
    require(rule.gives_truth or all(each.is_floating_point() for each in results), "it works on integers")
    require(not rule.checks_indices or results[0].is_cpu, "on a GPU, nothing would report an index out of range")
    if not isinstance(example(node), Tensor):
        require(all(user.target is operator.getitem for user in node.users), "its results are passed on as a whole")


def why_not(node: fx.Node, covered: Collection[fx.Node]) -> str | None:
    """Why a call cannot be in a spec. It is written into one of its own, and the compiler has the last word."""
    if not (rule := RULES.get(node.target)):
        return "the table of ops lacks it"
    if node.target is operator.getitem and not isinstance(example(node.args[0]), Tensor):
        return None if node.args[0] in covered and isinstance(node.args[1], int) else "its operand stays in PyTorch"
    try:
        _check_tensors(node, rule)
        trial = Translation(name_of=lambda _: "x")
        trial.add(node)
        result = trial.values[node]
        for each in filter(None, result if isinstance(result, list) else [result]):
            trial.spec.add_result(each)
    except Unsupported as reason:
        return str(reason)
    return _complaint(trial.finish(node)[0])
