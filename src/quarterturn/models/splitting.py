"""Cutting any network into a trunk and a branch, by tracing its top levels with torch.fx."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from quarterturn.errors import InputError

_ROOT = "network"
# Where the resolution never falls, as in a ViT, the trunk takes up to this share of the weights.
_TRUNK_SHARE = 0.85


class _OneInput(nn.Module):
    """Hides optional arguments, which tracing would otherwise treat as inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)


class _StageTracer(fx.Tracer):
    """Looks only inside containers, the bulk of the network, and whatever holds the named split."""

    def __init__(self, weights: int, split: str | None, probe: Tensor) -> None:
        super().__init__()
        self.probe, self.evaluating = probe, False
        self.weights, self.split = weights, f"{_ROOT}.{split}"
        self.outputs: list[tuple[str, fx.Node]] = []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if module_qualified_name == _ROOT or self.split.startswith(f"{module_qualified_name}."):
            return False
        if isinstance(m, nn.Sequential):
            return False
        has_stages = any(isinstance(child, nn.Sequential | nn.ModuleList) for child in m.children())
        return not (has_stages and _weight_count(m) > 0.75 * self.weights)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.evaluating:
            return forward(*args, **kwargs)
        result = super().call_module(m, forward, args, kwargs)
        if isinstance(result, fx.Proxy) and (name := self.path_of_module(m)) != _ROOT:
            self.outputs.append((name.removeprefix(f"{_ROOT}."), result.node))
        return result

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val if self.evaluating else super().getattr(attr, attr_val, parameter_proxy_cache)

    def to_bool(self, obj: fx.Proxy) -> bool:
        """A test of sizes has one answer, since the input's size is fixed. A test of values does not."""
        self.evaluating = True
        try:
            value = _values(self.root, self.graph, self.probe)[obj.node]
        finally:
            self.evaluating = False
        if isinstance(value, Tensor) or _reads_values(obj.node):
            return super().to_bool(obj)
        return bool(value)


def _reads_values(node: fx.Node) -> bool:
    """Whether a number came out of a tensor's contents, and not only its shape."""
    return any(earlier.target in ("item", "tolist") for earlier in node.graph.nodes)


def _values(root: nn.Module, graph: fx.Graph, inputs: Tensor) -> dict[fx.Node, Any]:
    run = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
    with torch.no_grad():
        run.run(inputs.clone())
    return run.env


def split_network(network: nn.Module, size: int, split: str | None) -> tuple[nn.Module, nn.Module, str, int]:
    """The trunk, the class branch, the module after which they part, and the number of classes.

    The halves share the network's layers. By default the branch is the last stage.
    """
    root = _OneInput(network).eval()
    probe = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = _logits(root, probe)
    tracer = _StageTracer(_weight_count(network), split, probe[:1])
    try:
        graph = tracer.trace(root)
        nodes, values = list(graph.nodes), _values(root, graph, probe)
    except Exception as error:  # tracing runs the user's own code
        raise InputError(
            f"cannot split {type(network).__name__}, because torch.fx cannot trace it ({error}); "
            "pass it as an nn.Sequential of its stages"
        ) from error
    if not torch.allclose(values[nodes[-1]], expected, rtol=1e-3, atol=1e-4):
        raise InputError(f"{type(network).__name__} gives other outputs each time, even in eval mode")

    cuts = _cuts(root, nodes, tracer.outputs, values)
    if not cuts:
        raise InputError(f"{type(network).__name__} has no module after which it can be split")
    split = split or _last_stage(root, nodes, cuts, values)
    if split not in cuts:
        raise InputError(f"cannot split after {split!r}; choose from {', '.join(cuts)}")
    at = nodes.index(cuts[split])
    trunk = _part(root, nodes[0], nodes[1 : at + 1], nodes[at])
    branch = _part(root, nodes[at], nodes[at + 1 : -1], nodes[-1].all_input_nodes[0])
    return trunk, branch, split, expected.shape[1]


def _logits(network: nn.Module, probe: Tensor) -> Tensor:
    try:
        with torch.no_grad():
            logits = network(probe.clone())
    except Exception as error:
        raise InputError(
            f"the network fails on inputs of shape {tuple(probe.shape)} ({error}); check the size"
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError("the network must return one tensor of logits, of shape (images, classes)")
    if (logits >= 0).all() and torch.allclose(logits.sum(1), torch.ones(len(probe))):
        raise InputError("the network returns probabilities; remove its last softmax")
    return logits


def _weight_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _weights_in(root: nn.Module, nodes: Iterable[fx.Node]) -> int:
    return sum(_weight_count(root.get_submodule(str(n.target))) for n in nodes if n.op == "call_module")


def _cuts(
    root: nn.Module, nodes: list[fx.Node], outputs: list[tuple[str, fx.Node]], values: dict[fx.Node, Any]
) -> dict[str, fx.Node]:
    """The modules whose output is all that the rest needs, with weights on both sides."""
    position = {node: at for at, node in enumerate(nodes)}
    total, before, needed_until, valid = _weights_in(root, nodes), 0, 0, set()
    for at, node in enumerate(nodes):
        before += _weights_in(root, [node])
        if needed_until <= at and 0 < before < total and isinstance(values.get(node), Tensor):
            valid.add(node)
        needed_until = max([needed_until, *(position[user] for user in node.users)])
    calls = Counter(name for name, _ in outputs)
    return {name: node for name, node in outputs if node in valid and calls[name] == 1}


def _last_stage(
    root: nn.Module, nodes: list[fx.Node], cuts: dict[str, fx.Node], values: dict[fx.Node, Any]
) -> str:
    sides = {name: values[node].shape[2] for name, node in cuts.items() if values[node].ndim == 4}
    last = min((side for side in sides.values() if side > 1), default=0)
    candidates = [name for name, side in sides.items() if side > last]
    # A ViT's only map is its patch embedding, so this list is empty for it.
    if not candidates:
        limit = _TRUNK_SHARE * _weights_in(root, nodes)
        candidates = [n for n in cuts if _weights_in(root, nodes[: nodes.index(cuts[n]) + 1]) <= limit]
    return candidates[-1] if candidates else next(iter(cuts))


def _part(root: nn.Module, source: fx.Node, body: list[fx.Node], result: fx.Node) -> nn.Module:
    graph = fx.Graph()
    copies = {source: graph.placeholder("inputs")}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    # A network that pools with `squeeze()` also drops the batch axis of a single picture.
    graph.output(graph.call_function(torch.atleast_2d, (copies[result],)))
    return fx.GraphModule(root, graph)
