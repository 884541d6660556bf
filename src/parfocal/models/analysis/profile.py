"""What one watched forward pass in training mode tells about a network."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parfocal.core.contracts import Task, Tensors, all_tensors, call_network, first_tensor, map_tensors
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.seeding import borrowed_globals
from parfocal.models.analysis.wiring import sole_readers
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import draws_at_random

Signature = tuple[str, ...]
"""The names of a pass's inputs. Empty for the images alone."""


@dataclass
class NetworkProfile:
    signatures: list[Signature] = field(default_factory=list)
    """The ways in which training calls the network."""
    calls: Counter[str] = field(default_factory=Counter)
    """How often each module is called, in the order of their first calls."""
    drawing: set[str] = field(default_factory=set)
    """The modules that draw random numbers themselves."""
    kept_bytes: Counter[str] = field(default_factory=Counter)
    """Per image, in fp32: what each module itself keeps for the backward pass."""
    input_bytes: Counter[str] = field(default_factory=Counter)
    """Per image: the size of each module's input."""
    macs: Counter[str] = field(default_factory=Counter)
    """Per image: the multiply-adds of each linear or convolutional layer."""
    unused: set[str] = field(default_factory=set)
    """Trainable parameters that the output does not depend on."""
    endings: list[str] = field(default_factory=list)
    """The modules that take one tensor, are called once, and give the network's output. The innermost is first."""
    undrawn: set[str] = field(default_factory=set)
    """The modules that are reached before anything has drawn from PyTorch's generator, in whatever way."""

    sole_readers: dict[str, str] = field(default_factory=dict)
    """For a layer of a network with BatchNorm: the module that reads its output, if no other does."""

    @property
    def takes_images_alone(self) -> bool:
        return not any(self.signatures)

    @property
    def random_layers(self) -> dict[str, int]:
        return {name: count for name, count in self.calls.items() if name in self.drawing}


def signature_of(inputs: Tensors) -> Signature:
    return tuple(sorted(inputs)) if isinstance(inputs, Mapping) else ()


def profile_task(task: Task, samples: int, device: torch.device | None = None) -> NetworkProfile:
    """The first pass's profile, with what passes that have other inputs reach beyond it, such as a mask token."""
    profiles: dict[Signature, NetworkProfile] = {}
    unused = []
    for one, inputs in zip(task.passes, task.example_inputs(samples), strict=True):
        if (signature := signature_of(inputs)) not in profiles:
            profiles[signature] = profile_network(task.network, map_tensors(lambda tensor: tensor.to(device), inputs))
        unused += [profiles[signature].unused] * one.is_trained
    profile, *others = profiles.values()
    for other in others:
        profile.signatures += other.signatures
        profile.calls |= other.calls
        profile.drawing |= other.drawing
        profile.sole_readers = dict(profile.sole_readers.items() & other.sole_readers.items())
    profile.unused = set.intersection(*unused)
    return profile


def profile_network(network: nn.Module, inputs: Tensors) -> NetworkProfile:
    """Watch these inputs go through. The network and the global generators are left as they were."""
    profile, inside, rows = NetworkProfile([signature_of(inputs)]), [""], len(first_tensor(inputs))
    latest: list[tuple[str, Tensor, int]] = []
    seen = {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in network.state_dict().values()}

    def enter(name: str, args: tuple[Any, ...]) -> None:
        inside.append(name)
        profile.calls[name] += 1
        if torch.equal(torch.get_rng_state(), generator_at_start):
            profile.undrawn.add(name)
        profile.input_bytes[name] += sum(arg.nbytes for arg in args if isinstance(arg, Tensor)) // rows

    def leave(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        name = inside.pop()
        # The version tells whether it has been changed in place since.
        latest[:] = [(one, its, version) for one, its, version in latest if its is output and its._version == version]
        if len(args) == 1 and isinstance(args[0], Tensor) and isinstance(output, Tensor) and not kwargs:
            latest.append((name, output, output._version))
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and isinstance(output, Tensor) and weight.ndim > 1:
            profile.macs[name] += output.numel() * weight.shape[1:].numel() // rows

    def keep(tensor: Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in seen:
            seen[id(storage)] = storage
            profile.kept_bytes[inside[-1]] += storage.nbytes() // rows

    class NoteDraws(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if draws_at_random(func, args, kwargs or {}):
                profile.drawing.add(inside[-1])
            return func(*args, **(kwargs or {}))

    with ExitStack() as stack, borrowed_globals(0), buffers_kept(network), torch.enable_grad():
        for name, module in network.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda _, args, name=name: enter(name, args)))
            stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        set_training(network, True)
        generator_at_start = torch.get_rng_state()
        try:
            with NoteDraws(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
                output = call_network(network, inputs)
        except Exception as error:
            raise BadInputError(
                f"The network fails in training mode, in {inside[-1]!r}: {first_line(error)}"
            ) from error
    if not (outputs := all_tensors(output)) or not all(isinstance(one, Tensor) for one in outputs):
        raise BadInputError(
            f"In training mode the network returns a {type(output).__name__}, not one tensor or a mapping of "
            "names to tensors. Turn off auxiliary outputs in model.args."
        )
    with buffers_kept(network):
        in_training = sole_readers(network, inputs, as_it_is=True)
    profile.sole_readers = dict(sole_readers(network, inputs).items() & in_training.items())
    profile.endings = [name for name, *_ in latest if name and profile.calls[name] == 1]
    used = _leaves(outputs)
    profile.unused = {
        name for name, weight in network.named_parameters() if weight.requires_grad and id(weight) not in used
    }
    return profile


@contextmanager
def buffers_kept(network: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to running statistics."""
    before = [buffer.clone() for buffer in network.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, value in zip(network.buffers(), before, strict=False):
                buffer.copy_(value)


def _leaves(outputs: list[Tensor]) -> set[int]:
    pending, visited = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [child for child, _ in node.next_functions]
    return {id(node.variable) for node in visited if hasattr(node, "variable")} | set(map(id, outputs))
