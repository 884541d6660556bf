"""One network on this process, after its transforms, and the passes through it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from parfocal.core.contracts import EmaModel, call_network
from parfocal.distributed.mesh import Mesh, summed
from parfocal.distributed.shards import gradient_of
from parfocal.execution.network.batch_norm import NormGroups
from parfocal.execution.network.transforms import TRANSFORMS
from parfocal.kernels.feature_cache import trained_head
from parfocal.layout.arrangement import Layout
from parfocal.layout.partition import Pieces, Root, Values
from parfocal.layout.precision import Precision
from parfocal.models.analysis.profile import NetworkProfile
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import RandomLayers


class PlacedNetwork:
    """Takes a whole network on the CPU, and keeps this process's part of it on the device."""

    network: nn.Module
    profile: NetworkProfile
    mesh: Mesh
    layout: Layout
    is_trained: bool
    norm_groups: NormGroups

    def __init__(
        self,
        network: nn.Module,
        profile: NetworkProfile,
        mesh: Mesh,
        ema_model: EmaModel | None = None,
        *,
        repeats_inputs: bool = False,
        without: Collection[str] = (),
    ) -> None:
        """`repeats_inputs` is the task's. `without` names transforms to leave out, beside the recipe's."""
        self.network, self.profile, self.mesh, self.layout = network, profile, mesh, mesh.layout
        self.is_trained, self.repeats_inputs = ema_model is None, repeats_inputs
        self._mode = (self.is_trained, ema_model.training_modules if ema_model else ())
        self.root, self._precision = Root(network), self.layout.precision
        self.trained_head = trained_head(network, profile) if self.is_trained else None
        """Found now, while the network's own methods can still be told from those that transforms put there."""
        self.random_layers = RandomLayers(network, {})
        self.norm_groups = NormGroups(self.layout.norm_batch, mesh.norm_group)
        self.fused: set[nn.Module] = set()
        """The modules whose output is that of a later one."""
        self.pieces: Pieces | None = None
        self.reduced_by_hand: list[nn.Parameter] = []
        self.entry: nn.Module = self.root
        """Calls to the network go through this, as `entry(work=...)`."""
        for transform in TRANSFORMS:
            if (
                transform.name not in without
                and self.layout.settings.uses(transform.name)
                and transform.precondition(self)
            ):
                transform.apply(self)
        self.weights: dict[str, Tensor] = dict(network.named_parameters())
        """As they are stored between passes: under FSDP, this process's shards."""
        set_training(network, *self._mode)

    def run(self, values: Values, rows: int, keys: Tensor | None) -> Values:
        """This process's pieces of one pass over `rows` rows. Call it within `entry`."""
        with self._passing(rows, keys), self._precision.autocast(self.mesh.device):
            if self.pieces is None:
                return (call_network(self.network, *values),)
            return self.pieces.run(self.root, self.layout.pieces(self.mesh.stage), values)

    def infer(self, values: Values, rows: int = 1) -> Values:
        """The same without gradients or randomness, and past DDP, whose replicas may have unequal work here."""
        with torch.no_grad():
            return self.root(work=lambda: self.run(values, rows, None))  # type: ignore[no-any-return]

    def finish_reduction(self) -> None:
        """Average over the replicas whatever gradients DDP could not."""
        if gradients := [gradient_of(weight) for weight in self.reduced_by_hand]:
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.layout.replicas
            parts = summed(flat, self.mesh.replicas).split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        set_training(self.network, False)
        if self.mesh.device.type == "cpu" and self.layout.settings.precision == "auto":
            self._precision = Precision()  # so that a run's scores are the very ones that `eval` gives
        try:
            yield
        finally:
            self._precision = self.layout.precision
            set_training(self.network, *self._mode)
            self.reshard()

    def reshard(self) -> None:
        """Free the gathered weights that a forward pass without a backward pass leaves behind."""
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextmanager
    def _passing(self, rows: int, keys: Tensor | None, calls: Mapping[str, int] | None = None) -> Iterator[None]:
        self._rows = rows
        self.norm_groups.set_rows(rows)
        with self.random_layers.keyed(keys, calls), self._precision.wide_norms(self.mesh.device):
            yield

    def checkpointed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a module's forward, and again in the backward pass in the place of keeping its activations."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # By the time that it is recomputed, another pass may have begun.
        rows, keys, calls = self._rows, self.random_layers.keys, self.random_layers.calls.copy()
        has_run = False

        def in_this_pass(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            with self._passing(rows, keys, calls):
                return forward(*args, **kwargs)

        # Stopping early could leave a BatchNorm with some of its groups counted twice and others once.
        with set_checkpoint_early_stop(False):
            return checkpoint(in_this_pass, *args, use_reentrant=False, **kwargs)
