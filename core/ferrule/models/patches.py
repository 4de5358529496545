"""New weights that come as named tensors, in any order and over any number of calls."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from ferrule.backend import Platform
from ferrule.errors import FerruleError
from ferrule.models import weights
from ferrule.models.operation import Operation
from ferrule.models.quantisation import SPARE
from ferrule.models.quantisation.scheme import Scheme
from ferrule.models.stores import MissingTensorError, Store, unwrapped


class Patches(NamedTuple):
    """What has been given since the last checkpoint."""

    stale: frozenset[str] = frozenset()
    """The modules and other weights for which the checkpoint no longer speaks."""
    held: Mapping[str, Tensor] = {}
    """On the host, until all that their kernel packs with them has been given too."""


class Patched(Store):
    """The caller's tensors, over those that are held, over the checkpoint's."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        earlier: Patches,
        under: Store | None,
        platform: Platform,
        scheme: Scheme | None,
    ) -> None:
        if not tensors:
            raise FerruleError("the update has no tensors: an iterator can be read only once")
        for name, tensor in tensors.items():
            if not (isinstance(name, str) and isinstance(tensor, Tensor)) or tensor.is_meta:
                raise FerruleError(f"{name!r} must be a name, with a tensor that has data")
        self._fresh = {unwrapped(name): tensor for name, tensor in tensors.items()}
        self._given, self._under = {**earlier.held, **self._fresh}, under
        self._by_owner = defaultdict(set)
        for name in self._given:
            self._by_owner[_owner(name)].add(name)
        self._stale = {*earlier.stale, *self._by_owner}
        # Old scales of the cache do not go with new weights, so they are measured again.
        lent = {
            saved_as
            for name, saved_as in (under.saved_as if under else {}).items()
            if _owner(name) not in self._stale and not re.search(_CACHE_SCALES, name)
        }
        super().__init__("the update", lent | self._given.keys(), platform, scheme)
        self._pin_memory = False  # they may be on any device
        self._has_borrowed = False
        self._held = dict(earlier.held)

    @property
    def patches(self) -> Patches:
        """Once it has been sorted, and if it is then applied."""
        return Patches(frozenset(self._stale), self._held)

    def sort(self, operations: Iterable[Operation]) -> tuple[list[Operation], dict[Operation, str]]:
        """Those that it can fill, and those that it changes but lacks a named tensor for."""
        ready, lacking, spent, kept = [], {}, set[str](), set[str]()
        for operation in operations:
            names = weights.all_names(operation)
            own = self._own(names)
            # One that reads nothing counts too, as it may have been emptied.
            if names and not self._is_changed(own):
                continue
            self._has_borrowed = False
            try:
                weights.check_finite(operation, self)
                ready.append(operation)
            except MissingTensorError as error:
                lacking[operation] = error.name
            (kept if self._has_borrowed or operation in lacking else spent).update(own)
            if own:  # by the names that it was not given under, the checkpoint's are out of date
                self._stale.update(map(_owner, names - weights.names_in(self, operation)))
        self.used |= kept
        self._held = {name: x for name, x in self._held.items() if name not in spent - kept}
        for name in kept & self._fresh.keys():
            self._held[name] = self._fresh[name].detach().to("cpu", copy=True)
        return ready, lacking

    def newness(self, names: Iterable[str]) -> int:
        own = self._own(names)
        return 2 if own & self._fresh.keys() else int(bool(own))

    def unused(self) -> list[str]:
        return sorted(self._fresh.keys() - self.used)

    def _own(self, names: Iterable[str]) -> set[str]:
        return {given for name in names for given in self._by_owner.get(_owner(name), ())}

    def _is_changed(self, own: set[str]) -> bool:
        """A tensor that may go unread counts only beside others that wait."""
        fresh = own & self._fresh.keys()
        return bool(fresh) and (fresh != own or not all(re.search(SPARE, x) for x in fresh))

    def _get(self, saved_as: str) -> Tensor:
        if saved_as in self._given or self._under is None:
            return self._given[saved_as].detach()
        self._has_borrowed = True
        return self._under._get(saved_as)


_CACHE_SCALES = r"\.([kv]|kv|kv_cache|output)_scale$"
_PARTS = re.compile(
    r"\.(q?weight\w*|qzeros|scales|g_idx|(deq|input)_scale)$|(?<=_proj)_(blocks|scales|scale_inv)$"
)


def _owner(name: str) -> str:
    """The same for a matrix and all its parts, however it is quantised."""
    return _PARTS.sub("", name)
