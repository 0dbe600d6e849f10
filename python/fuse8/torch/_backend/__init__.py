"""The backend of torch.compile.

It rewrites the graph that Dynamo has captured: `partition` finds the parts that the table of ops covers, `spec` writes
each as a spec, and a `Part` runs that in their place. PyTorch runs the rest as it was written.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ...options import check_layer_keywords
from .._program import program
from .normalize import normalize
from .part import replace_with_part
from .partition import partition
from .report import GraphReport, record

_EMPTY_SPEC = "layer check(x: f32[1]) -> y { y = x }"


def _checkpoint(subgraph: fx.GraphModule, *arguments: Any, **_settings: Any) -> Any:
    """Dynamo's own op counts on a later compiler to repeat the random numbers."""
    context = subgraph.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(subgraph, *arguments, use_reentrant=False, context_fn=context)


def _rewrite(module: fx.GraphModule, options: dict[str, Any], report: GraphReport) -> None:
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            _rewrite(module.get_submodule(node.args[0].target), options, report)
            node.target = _checkpoint
    normalize(module.graph)
    groups, left = partition(module.graph)
    for group in groups:
        replace_with_part(module, group, options, left, report)
    report.add_left(left)
    module.graph.lint()
    module.recompile()


def compile_graph(module: fx.GraphModule, options: Mapping[str, Any]) -> fx.GraphModule:
    chosen = {"recipe": "tensorwise", **options}
    check_layer_keywords(chosen, without=("defines", "recompute"))
    program(_EMPTY_SPEC, **{**chosen, "precision": None})  # a mistake in the options is no reason to leave a part
    _rewrite(module, chosen, record(module))
    return module
