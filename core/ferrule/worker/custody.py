"""Replaces the weights while the engine runs, and puts them away while it sleeps."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import msgspec
from torch import Tensor

from ferrule.backend import Platform
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.model import Model, Update
from ferrule.models.patches import Patched, Patches
from ferrule.models.quantisation import scheme_of
from ferrule.models.quantisation.scheme import Scheme
from ferrule.models.stores import Files, Random, Store
from ferrule.worker.calibration import calibrate

NewWeights = str | os.PathLike[str] | Mapping[str, Tensor] | None
"""A checkpoint, tensors by the names that it would give them, or None for the last checkpoint."""


def gathered(given: NewWeights | Iterable[tuple[str, Tensor]]) -> NewWeights:
    """An iterator may reuse its tensors or have no room for them all, so they go to the host."""
    if given is None or isinstance(given, str | os.PathLike | Mapping):
        return given
    try:
        if isinstance(given, list | tuple):
            return dict(given)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in given}
    except (AttributeError, TypeError, ValueError) as error:
        raise FerruleError(
            f"new weights are a folder, or names with tensors ({describe(error)})"
        ) from error


class Staged(NamedTuple):
    update: Update
    origin: Checkpoint | None
    scheme: Scheme | None
    patches: Patches


class Custody:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        platform: Platform,
        open_model: Callable[[Checkpoint], Model],
    ) -> None:
        self._config, self._model, self._platform = config, model, platform
        self._open_model, self._outline = open_model, model.outline()
        self._origin = None if config.load_format == "dummy" else checkpoint
        self._scheme = scheme_of(checkpoint)
        self._patches = Patches()
        self._lost: dict[Hashable, str] = {}
        """The parts of the model that hold no weights, or ones that do not go with the rest."""
        self._away: list[tuple[Callable[[Tensor | None], object], Tensor | None]] = []

    @property
    def is_away(self) -> bool:
        return bool(self._away)

    @property
    def lacking(self) -> str | None:
        """One of the tensors without which the model cannot serve."""
        return max(self._lost.values(), key=bool, default=None)

    @functools.cached_property
    def _parts(self) -> dict[Hashable, str]:
        return self._model.parts()

    def put_away(self, keep: bool) -> None:
        """Frees the device's memory. The tensors stay, so every kernel still has its own."""
        tensors = {(x.data_ptr(), x.shape): x for x in self._model.tensors() if x.numel()}.values()
        copies = [x.to("cpu", copy=True) if keep else None for x in tensors]
        if not keep:
            self._lost = dict(self._parts)
        self._away = list(zip(map(self._platform.vacate, tensors), copies, strict=True))

    def bring_back(self) -> None:
        for refill, copy in self._away:
            refill(copy)
        self._away = []

    def stage(self, new: NewWeights) -> Staged:
        """Reads them all once, to raise any error before a weight has been touched."""
        origin = self._origin
        if isinstance(new, Mapping):
            under = self._open(origin) if origin and not origin.has_changed else None
            store = Patched(new, self._patches, under, self._platform, self._scheme)
            return Staged(self._model.stage(store), origin, self._scheme, store.patches)
        if new is not None:
            named = msgspec.structs.replace(self._config, model=os.fspath(new), revision=None)
            origin = Checkpoint(named)
        if origin:
            self._check_alike(origin := origin.as_it_is_now())
        scheme = scheme_of(origin) if origin else self._scheme
        return Staged(self._model.stage(self._open(origin)), origin, scheme, Patches())

    def apply(self, staged: Staged) -> None:
        """If it fails, the model goes back to its checkpoint, or else is no longer whole."""
        try:
            self._apply(staged)
        except BaseException:
            with contextlib.suppress(Exception):
                self.restore()
            raise

    def restore(self) -> None:
        """Makes the model whole, if a checkpoint has all the weights that it last served."""
        if self._lost and not self._patches.stale:
            self._apply(self.stage(None))

    def _apply(self, staged: Staged) -> None:
        update, parts = staged.update, set(staged.update.parts)
        after = {part: name for part, name in self._lost.items() if part not in parts}
        after |= update.lacking
        self._lost |= {part: name for part, name in self._parts.items() if part in parts}
        update.apply()
        if not after:
            calibrate(self._model, self._platform)
        self._platform.module.synchronize(self._platform.device)
        _, self._origin, self._scheme, self._patches = staged
        self._lost = after

    def _check_alike(self, other: Checkpoint) -> None:
        ours, theirs = self._outline, self._open_model(other).outline()
        if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise FerruleError(
                f"{other.name} is another model: by its config.json, {differing[0]} differs"
            )

    def _open(self, origin: Checkpoint | None) -> Store:
        return Files(origin, self._platform) if origin else Random(self._platform)
