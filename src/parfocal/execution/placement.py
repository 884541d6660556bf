"""One network on this process: cut, cast, recomputed, compiled and sharded, in that order, with its names intact."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.contracts import EmaModel
from parfocal.core.patterns import outermost
from parfocal.distributed.mesh import Mesh, summed
from parfocal.execution.batch_norm import NormGroups
from parfocal.execution.optimizer_step import gradient_of
from parfocal.kernels.fast_paths import tune
from parfocal.kernels.feature_cache import FeatureCache, trained_head
from parfocal.layout.partition import Root, Values, cut_network
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.memory_format import avoid_strided_pointwise, choose_memory_format, to_channels_last
from parfocal.models.profile import NetworkProfile

_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
_LEAVE_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False}


class PlacedNetwork:
    """Takes a whole network on the CPU, and keeps this process's part of it on the device."""

    def __init__(
        self,
        network: nn.Module,
        profile: NetworkProfile,
        mesh: Mesh,
        ema_model: EmaModel | None = None,
        *,
        tuned: bool = True,
    ) -> None:
        layout, trained = mesh.layout, ema_model is None
        self._mode = (trained, ema_model.training_modules if ema_model else ())
        self.network, self._mesh, self._root = network, mesh, Root(network)
        fast = layout.settings.fast_paths
        # Both come first: they must tell the network's own methods from those that are put in their place here.
        self._head = trained_head(network, profile) if fast and trained else None
        avoid_strided_pointwise(network, mesh.device)
        if tuned and fast:
            tune(
                network,
                mesh.device,
                layout.cuts,
                dtype=layout.precision.dtype,
                compiled=layout.settings.compile,
            )
        if not fast:
            choose_memory_format(network, fast=False)
        self._random = RandomLayers(network, profile.random_layers)
        self._norms = NormGroups(network, layout.norm_batch, mesh.norm_group)
        self.draws = bool(profile.drawing)
        self._pieces = cut_network(self._root, layout.cuts) if layout.cuts else None
        if self._pieces is not None:
            self._pieces.keep_only(self._root, layout.pieces(mesh.stage))
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(trained and parameter.requires_grad and name not in profile.unused)
        layout.precision.apply(network, mesh.device, trained=trained)
        if mesh.device.type != "cpu" and layout.shards == 1:  # FSDP moves one unit at a time, as it shards it
            self._root.to(mesh.device)
        if fast and layout.shards == 1:  # FSDP takes only contiguous weights
            to_channels_last(network)
        self._compile_and_recompute(layout.recomputed if trained else ())
        self._reduced_by_hand: list[nn.Parameter] = []
        self.entry = self._distribute(trained)
        """Calls to the network go through this, as `entry(work=...)`."""
        self.weights: dict[str, Tensor] = dict(network.named_parameters())
        """As they are stored between passes: under FSDP, this process's shards."""
        set_training(network, *self._mode)

    def cache_features(self, *, in_training: bool) -> None:
        """Where the backbone is frozen, and this process has all of it."""
        layout = self._mesh.layout
        is_whole = not layout.cuts and layout.shards == 1 and not hasattr(self.network, QUANTIZERS)
        if is_whole and self._head is not None:
            self.network.forward = FeatureCache(self.network, self._head, in_training=in_training)

    def run(self, values: Values, rows: int, keys: Tensor | None) -> Values:
        """This process's pieces of one pass over `rows` rows. Call it within `entry`."""
        layout = self._mesh.layout
        with self._passing(rows, keys), layout.precision.autocast(self._mesh.device):
            if self._pieces is None:
                return (self.network(*values),)
            return self._pieces.run(self._root, layout.pieces(self._mesh.stage), values)

    def infer(self, values: Values, rows: int = 1) -> Values:
        """The same without gradients or randomness, and past DDP, whose replicas may have unequal work here."""
        with torch.no_grad():
            return self._root(work=lambda: self.run(values, rows, None))  # type: ignore[no-any-return]

    def finish_reduction(self) -> None:
        """Average over the replicas whatever gradients DDP could not."""
        if gradients := [gradient_of(weight) for weight in self._reduced_by_hand]:
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / self._mesh.layout.replicas
            parts = summed(flat, self._mesh.replicas).split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        set_training(self.network, False)
        try:
            yield
        finally:
            set_training(self.network, *self._mode)
            self.reshard()

    def reshard(self) -> None:
        """Free the gathered weights that a forward pass without a backward pass leaves behind."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextmanager
    def _passing(self, rows: int, keys: Tensor | None, calls: Mapping[str, int] | None = None) -> Iterator[None]:
        self._rows = rows
        self._norms.set_rows(rows)
        with self._random.keyed(keys, calls), self._mesh.layout.precision.wide_norms(self._mesh.device):
            yield

    def replay(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, bound to the present pass: by the time it is recomputed, another may have begun."""
        rows, keys, calls = self._rows, self._random.keys, self._random.calls.copy()
        has_run = False

        def bound(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return function(*args, **kwargs)
            with self._passing(rows, keys, calls):
                return function(*args, **kwargs)

        return bound

    def _compile_and_recompute(self, recomputed: tuple[str, ...]) -> None:
        layout = self._mesh.layout
        if layout.settings.compile:
            # Block by block where something must happen between the blocks, outside the compiler's sight.
            in_blocks = layout.cuts or layout.recomputed or layout.shards > 1
            units = outermost({*layout.blocks, *layout.recomputed}) if in_blocks else {""}
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(units))
            for module in map(self.network.get_submodule, units):
                module.forward = torch.compile(module.forward)
        for module in map(self.network.get_submodule, recomputed):
            module.forward = _Recomputed(self, module.forward)

    def _distribute(self, trained: bool) -> nn.Module:
        mesh, precision = self._mesh, self._mesh.layout.precision
        gradient_dtype = None if precision.name == "fp32" else precision.gradient_dtype
        if mesh.shard_mesh is not None:
            # FSDP wants one type in each unit, so modules stored in another are units of their own.
            usual = precision.weight_dtype if trained else torch.float32
            odd = [m for m in self.network.modules() if any(p.dtype != usual for p in m.parameters(recurse=False))]
            blocks = [self.network.get_submodule(name) for name in mesh.layout.blocks]
            units = [m for m in reversed(list(self.network.modules())) if m in {*odd, *blocks} and list(m.parameters())]
            policy = MixedPrecisionPolicy(reduce_dtype=gradient_dtype, cast_forward_inputs=False)
            for unit in units:
                fully_shard(unit, mesh=mesh.shard_mesh, mp_policy=policy, reshard_after_forward=mesh.pipeline is None)
            fully_shard(self._root, mesh=mesh.shard_mesh, mp_policy=policy, reshard_after_forward=False)
            return self._root
        trainable = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        retyped = [parameter for parameter in trainable if gradient_dtype not in (None, parameter.dtype)]
        for parameter in retyped:
            parameter.grad_dtype = gradient_dtype
        # DDP takes only gradients of their weight's own type.
        self._reduced_by_hand = trainable if retyped and mesh.replicas is not None else []
        if mesh.replicas is None or retyped or not trainable:
            return self._root
        return DistributedDataParallel(
            self._root, process_group=mesh.replicas, gradient_as_bucket_view=True, **_LEAVE_BUFFERS
        )


@dataclass(frozen=True, eq=False)
class _Recomputed:
    placed: PlacedNetwork
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        # Stopping early could leave a BatchNorm with some of its groups counted twice and others once.
        with set_checkpoint_early_stop(False):
            return checkpoint(self.placed.replay(self.forward), *args, use_reentrant=False, **kwargs)
