"""Replaces the weights while the engine runs, and puts them away while it sleeps."""

import contextlib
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
from ferrule.models.quantisation import scheme_of
from ferrule.models.stores import Files, Patched, Random, Store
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
    patched: set[str]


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
        self._patched: set[str] = set()
        """The tensors that have been given since the origin was loaded."""
        self._lost: set[Hashable] = set()
        """The parts of the model that hold no weights, or ones that do not go with the rest."""
        self._away: list[tuple[Callable[[Tensor | None], object], Tensor | None]] = []

    @property
    def is_away(self) -> bool:
        return bool(self._away)

    @property
    def is_whole(self) -> bool:
        return not self._lost

    def put_away(self, keep: bool) -> None:
        """Frees the device's memory. The tensors stay, so every kernel still has its own."""
        tensors = {(x.data_ptr(), x.shape): x for x in self._model.tensors() if x.numel()}.values()
        copies = [x.to("cpu", copy=True) if keep else None for x in tensors]
        if not keep:
            self._lost = self._model.parts()
        self._away = list(zip(map(self._platform.vacate, tensors), copies, strict=True))

    def bring_back(self) -> None:
        for refill, copy in self._away:
            refill(copy)
        self._away = []

    def stage(self, new: NewWeights) -> Staged:
        """Reads them all once, to raise any error before a weight has been touched."""
        if isinstance(new, Mapping):
            under = self._open(self._origin) if self._origin else None
            store = Patched(new, under, self._patched, self._platform, self._scheme)
            return Staged(self._model.stage(store), self._origin, self._patched | store.given)
        origin = self._origin
        if new is not None:
            named = msgspec.structs.replace(self._config, model=os.fspath(new), revision=None)
            origin = Checkpoint(named)
            self._check_alike(origin)
        return Staged(self._model.stage(self._open(origin)), origin, set())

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
        if self._lost and not self._patched:
            self._apply(self.stage(None))

    def _apply(self, staged: Staged) -> None:
        still_lost = self._lost - staged.update.parts
        self._lost |= staged.update.parts
        staged.update.apply()
        if not still_lost:
            calibrate(self._model, self._platform)
        self._platform.module.synchronize(self._platform.device)
        self._origin, self._patched, self._lost = staged.origin, staged.patched, still_lost

    def _check_alike(self, other: Checkpoint) -> None:
        ours, theirs = self._outline, self._open_model(other).outline()
        if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise FerruleError(
                f"{other.name} is another model: by its config.json, {differing[0]} differs"
            )

    def _open(self, origin: Checkpoint | None) -> Store:
        return Files(origin, self._platform) if origin else Random(self._platform)
