"""Which kernel serves each operation, and why the others do not."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from ferrule.backend import Kernel, Paged, Platform, Spec
from ferrule.models.operation import Operation

K = TypeVar("K", bound=Kernel[Any])


class Choice(NamedTuple):
    operation: str
    kernel: type[Kernel[Any]]
    refusals: dict[type[Kernel[Any]], str]


class Chooser:
    """Builds kernels for a platform, and keeps a record of its choices."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.choices: list[Choice] = []

    @property
    def capturable(self) -> bool:
        return all(choice.kernel.capturable for choice in self.choices)

    def equip(self, operations: Iterable[Operation]) -> None:
        """Gives each its kernel. Those with a paged cache get one class, since they share it."""
        operations = list(operations)
        paged = {each.spec: None for each in operations if issubclass(each.interface, Paged)}
        for each in operations:
            specs = list(paged) if each.spec in paged else [each.spec]
            kernel = self.choose(each.name, each.interface, specs)
            each.use(kernel(each.spec, self.platform))

    def build(self, operation: str, interface: type[K], spec: Spec) -> K:
        return self.choose(operation, interface, [spec])(spec, self.platform)

    def choose(self, operation: str, interface: type[K], specs: Sequence[Spec]) -> type[K]:
        """The first class that takes all the specs. The reference comes last, and takes any."""
        chosen, refusals = cast(type[Kernel[Any]], interface), {}
        for kernel in self.platform.kernels:
            if issubclass(kernel, interface):
                reason = next(filter(None, (refusal(kernel, spec) for spec in specs)), None)
                if reason is None:
                    chosen = kernel
                    break
                refusals[cast(type[Kernel[Any]], kernel)] = reason
        if (choice := Choice(operation, chosen, refusals)) not in self.choices:
            self.choices.append(choice)
        return cast(type[K], chosen)


def refusal(kernel: type[Kernel[Any]], spec: Spec) -> str | None:
    if unknown := spec.features - set(kernel.handles):
        return f"does not handle {', '.join(sorted(unknown))}"
    return kernel.refuses(spec)
