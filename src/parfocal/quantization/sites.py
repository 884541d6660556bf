"""Answering chosen PyTorch calls inside a network, whose code, modules and names stay as they are.

So dropout, stochastic depth, recomputation and shards work as they do without quantization.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode

_ALIASES = {"iadd": "add", "imul": "mul", "concat": "cat", "concatenate": "cat"}


class Site(NamedTuple):
    """The n-th call of a function in the code of one module itself."""

    module: str
    function: str
    number: int

    def __str__(self) -> str:
        return f"{self.module}:{self.function}{self.number or ''}"


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        """The same for a function, a method and their in-place forms."""
        name = getattr(self.function, "__name__", "").strip("_")
        return _ALIASES.get(name, name)

    def named(self, *names: str) -> dict[str, Any]:
        """The arguments that were given, with the positional ones under these names."""
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)


class Interceptor:
    """Hands every call in the code of the `owners` to `answer`. `shared` modules count as code of their caller."""

    def __init__(
        self, network: nn.Module, owners: Collection[str], shared: Collection[str], answer: Callable[[Site, Call], Any]
    ) -> None:
        self.answer = answer
        self.scopes: list[_Scope | None] = []
        for name, module in network.named_modules():
            if name not in shared:
                # Hooks hide a child's calls from its parent. They are not enough, as a recomputation bypasses them.
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)
            if name in owners:
                module.forward = _Watched(self, name, module.forward)

    def _enter(self, *_: object) -> None:
        self.scopes.append(None)

    def _leave(self, *_: object) -> None:
        self.scopes.pop()


@dataclass(eq=False)
class _Watched:
    interceptor: Interceptor
    module: str
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.interceptor.scopes.append(scope := _Scope(self.interceptor, self.module))
        try:
            with scope:
                return self.forward(*args, **kwargs)
        finally:
            self.interceptor.scopes.pop()


class _Scope(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor, module: str) -> None:
        super().__init__()
        self._interceptor, self._module, self._calls = interceptor, module, Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if self._interceptor.scopes[-1] is not self:
            return call()
        site = Site(self._module, call.name, self._calls[call.name])
        self._calls[call.name] += 1
        return self._interceptor.answer(site, call)
