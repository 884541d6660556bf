"""Cutting any network into pipeline pieces at named modules.

Only the modules that hold a cut are traced; all others stay real modules under their own names. Tracing freezes
`self.training` and which arguments are given, so there is one trace for each mode and signature.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from timm.layers import get_notrace_functions
from torch import Tensor, fx, nn

from parfocal.core.contracts import Tensors, call_network, map_tensors
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.patterns import is_inside, lineage
from parfocal.layout.blocks import holds_cut
from parfocal.models.analysis.profile import NetworkProfile, Signature, signature_of
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import RandomLayers

Values = tuple[Any, ...]
"""At the network's ends, a pass's input or output alone. At a cut, its signature and all that later code needs."""

_PREFIX = "network."


class Root(nn.Module):
    """The module that DDP and FSDP wrap. They see only `forward`, so all work on the network is passed through it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *tensors: Tensor, work: Callable[..., Any], **kwargs: Any) -> Any:
        return work(*tensors, **kwargs)


@dataclass(frozen=True)
class Pieces:
    """The graphs between the cuts, by mode and signature, and the pieces that need each tensor of the network."""

    graphs: dict[tuple[bool, Signature], list[fx.Graph]]
    users: dict[str, set[int]]

    def run(self, root: Root, pieces: range, values: Values) -> Values:
        if pieces.start == 0:
            signature = signature_of(values[0])
        else:
            signature, values = values[0], values[1:]
        graphs = self.graphs[root.network.training, signature]
        for piece in pieces:
            interpreter = fx.Interpreter(root, graph=graphs[piece])
            interpreter.extra_traceback = False
            values = interpreter.run(*values)
        return values if pieces.stop == len(graphs) else (signature, *values)

    def keep_only(self, root: Root, pieces: range) -> None:
        """Let go of the tensors of other pieces. What no piece uses stays with the first, so that it is still saved."""
        for name, _ in list(_tensors(root.network)):
            if self.users.get(name, {0}).isdisjoint(pieces):
                owner, _, attribute = name.rpartition(".")
                setattr(root.network.get_submodule(owner), attribute, None)


def cut_network(root: Root, cuts: Sequence[str], signatures: Sequence[Signature] = ((),)) -> Pieces:
    ways = dict.fromkeys([(False, ()), *product((False, True), signatures)])  # evaluation passes the images alone
    graphs = {way: _split(_trace(root, cuts, *way), cuts) for way in ways}
    targets: dict[str, set[int]] = {}
    for pieces in graphs.values():
        for piece, graph in enumerate(pieces):
            for node in graph.nodes:
                if node.op in ("call_module", "get_attr"):
                    targets.setdefault(node.target.removeprefix(_PREFIX), set()).add(piece)
    users = {
        name: set().union(*(targets.get(part, ()) for part in lineage(name))) for name, _ in _tensors(root.network)
    }
    sharers: dict[int, set[int]] = {}
    for name, parameter in root.network.named_parameters(remove_duplicate=False):
        sharers.setdefault(id(parameter), set()).update(users[name])
        if len(sharers[id(parameter)]) > 1:
            raise BadInputError(
                f"execution.pipeline: the parameter {name} is used on both sides of a cut. Move the cut."
            )
    return Pieces(graphs, {name: pieces for name, pieces in users.items() if pieces})


def check_cuts(network: nn.Module, cuts: Sequence[str], profile: NetworkProfile, inputs: Tensors) -> None:
    """Cut a copy that shares the network's weights, and see that it still runs."""
    root = Root(copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()}))
    RandomLayers(root.network, profile.random_layers)
    pieces = cut_network(root, cuts, profile.signatures)
    root.eval()
    device = next(network.parameters()).device
    try:
        with torch.no_grad():
            pieces.run(root, range(len(cuts) + 1), (map_tensors(lambda tensor: tensor.to(device), inputs),))
    except Exception as error:
        raise BadInputError(
            f"execution.pipeline: the network does not run once it is cut: {first_line(error)}"
        ) from error


class _CutTracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, cuts: Sequence[str]) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self._cuts = [_PREFIX + cut for cut in cuts]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not holds_cut(module_qualified_name, self._cuts)


class _Call(nn.Module):
    """Has the tracer call the network as a pass would: with its inputs alone, and through any wrapper of `forward`."""

    def __init__(self, network: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.network, self._signature = network, signature

    def forward(self, inputs: Any) -> Any:
        return call_network(self.network, {name: inputs[name] for name in self._signature} or inputs)


def _trace(root: Root, cuts: Sequence[str], training: bool, signature: Signature) -> fx.Graph:
    set_training(root.network, training)
    call, tracer = _Call(root.network, signature), _CutTracer(cuts)
    try:
        graph = tracer.trace(call)
    except Exception as error:
        holders = dict.fromkeys(part for cut in cuts for part in lineage(cut)[:-1])
        raise BadInputError(
            f"execution.pipeline: the code around the cuts (the forward of {', '.join(['the network', *holders])}) "
            f"cannot be traced: {first_line(error)}. Cut at an outer module, or use execution.shard instead."
        ) from error
    for node in graph.find_nodes(op="get_attr"):
        if not node.target.startswith(_PREFIX):  # a constant that tracing made, which must move with the network
            name = f"constant_{len(list(root.buffers(recurse=False)))}"
            root.register_buffer(name, getattr(call, node.target), persistent=False)
            node.target = name
    return graph


def _split(graph: fx.Graph, cuts: Sequence[str]) -> list[fx.Graph]:
    """One graph per piece. A value that a later piece needs is handed through every piece in between."""
    piece_of: dict[fx.Node, int] = {}
    piece = 0
    for node in graph.nodes:
        if piece < len(cuts) and node.op == "call_module" and is_inside(node.target, _PREFIX + cuts[piece]):
            piece += 1
        if node.op != "get_attr":  # those are fetched wherever they are needed
            piece_of[node] = -1 if node.op == "placeholder" else piece
    if piece < len(cuts):
        raise BadInputError(
            f"execution.pipeline: {cuts[piece]!r} is not called in every pass of training and in evaluation."
        )

    def entering(piece: int) -> list[fx.Node]:
        return [
            node
            for node, made in piece_of.items()
            if made < piece <= max(map(piece_of.__getitem__, node.users), default=0)
        ]

    graphs = []
    for piece in range(len(cuts) + 1):
        part = fx.Graph()
        copies = {node: part.placeholder(node.name) for node in entering(piece)}

        def copy_of(node: fx.Node, part: fx.Graph = part, copies: dict[fx.Node, fx.Node] = copies) -> fx.Node:
            if node not in copies:
                copies[node] = part.node_copy(node, copy_of)
            return copies[node]

        for node in (node for node, made in piece_of.items() if made == piece and node.op != "output"):
            copy_of(node)
        leaving = entering(piece + 1) if piece < len(cuts) else graph.output_node().args
        part.output(fx.map_arg(tuple(leaving), copy_of))
        graphs.append(part)
    return graphs


def _tensors(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from network.named_parameters(remove_duplicate=False)
    yield from network.named_buffers(remove_duplicate=False)
