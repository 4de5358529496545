"""A record of the experts that each token was sent to, for `enable_return_routed_experts`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import ExpertsSpec, Ints, Platform
from ferrule.errors import FerruleError
from ferrule.models.model import Model
from ferrule.protocol import Limits, StepPlan
from ferrule.worker.batch import Batch
from ferrule.worker.staging import Frame

Routes = dict[int, tuple[int, Ints]]


class RouteLog:
    """Where a layer has no experts, or takes fewer than others, the rest are -1."""

    def __init__(
        self, model: Model, batch: Batch, limits: Limits, max_tokens: int, platform: Platform
    ) -> None:
        mixtures = {op: op.spec for op in model.operations() if isinstance(op.spec, ExpertsSpec)}
        if not mixtures:
            raise FerruleError(
                "enable_return_routed_experts needs a model that has experts on ferrule's kernels"
            )
        size = model.sizes.layers, max(spec.top_k for spec in mixtures.values())
        self._step = torch.full((max_tokens, *size), -1, dtype=torch.int32, device=platform.device)
        for operation, spec in mixtures.items():
            log = self._step[:, operation.layer, : spec.top_k]
            earlier = operation.run  # it may be the log of a runner that has gone to sleep
            operation.run = _Logged(earlier.run if isinstance(earlier, _Logged) else earlier, log)
        self._batch, self._pinned = batch, platform.pin_memory
        self._request_ids: dict[int, int] = {}
        self._by_slot = None
        """For prefix hits, whose tokens are not computed again."""
        if limits.keeps_every_token:
            self._by_slot = np.zeros((limits.num_blocks * limits.block_size, *size), np.int16)

    def collect(self, plan: StepPlan, frame: Frame) -> Callable[[], Routes]:
        """Starts a download. Call the results in the order of the steps, once each has ended."""
        self._request_ids |= {new.row: new.request.id for new in plan.admitted}
        request_ids = [self._request_ids[row] for row in plan.rows.tolist()]
        starts, ends = plan.starts.tolist(), plan.counts.cumsum()
        download = self._step[: ends[-1]].to("cpu", copy=True, non_blocking=self._pinned)
        slots = frame.step.host.slots[: ends[-1]].copy()
        admitted = zip(plan.admitted[::-1], starts[::-1], strict=False)
        hits = {new.request.id: self._batch.slots(new.row, n) for new, n in admitted if n}

        def finish() -> Routes:
            chosen = np.split(download.numpy().copy(), ends[:-1])
            routes = dict(zip(request_ids, zip(starts, chosen, strict=True), strict=True))
            if self._by_slot is not None:
                self._by_slot[slots] = download.numpy()
                for id_, cached in hits.items():
                    routes[id_] = 0, np.concatenate([self._by_slot[cached], routes[id_][1]])
            return routes

        return finish


@dataclass
class _Logged:
    run: Callable[..., Tensor]
    log: Tensor

    def __call__(self, x: Tensor, ids: Tensor, *rest: Tensor) -> Tensor:
        self.log[: len(ids)] = ids
        return self.run(x, ids, *rest)
