"""The collectives: among the ranks that torchrun started, or else in a group of one."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ferrule.backend import Communicator
from ferrule.testing.numerics import error
from ferrule.testing.report import require
from ferrule.testing.trial import Trial


def communicator(trial: Trial) -> None:
    platform = trial.platform
    result = trial.report.result("communicator", platform.communicator)
    backend = platform.collective_backend
    with trial.report.case(result, f"a {backend} group"), _world(backend) as group:
        if group.size() == 1:
            result.note = "one rank only; start it with torchrun for more"
        ours = platform.communicator(group)
        for dtype in platform.dtypes:
            for name, found, expected in _collectives(trial, ours, dtype):
                with trial.report.case(result, f"{name} of {dtype}"):
                    require(found.shape == expected.shape, f"the result is {found.shape}")
                    result.measure(error(found, expected), torch.finfo(dtype).eps)


@contextlib.contextmanager
def _world(backend: str) -> Iterator[dist.ProcessGroup]:
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            if dist.is_torchelastic_launched():
                dist.init_process_group(backend)
            else:
                store = dist.HashStore()  # type: ignore[attr-defined]
                dist.init_process_group(backend, store=store, rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        assert dist.group.WORLD is not None
        yield dist.group.WORLD


def _collectives(
    trial: Trial, ours: Communicator, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Every rank knows what all hold: small integers, whose sums are exact in any dtype."""
    rank, size = ours.rank, ours.size
    held = torch.randint(-4, 5, (size, size * (size + 1), 72)).float()

    def mine(rows: int | None = None) -> Tensor:
        return trial.upload(held[rank, :rows].to(dtype))

    yield "all_reduce", ours.all_reduce(mine()), held.sum(dim=0)
    yield "all_gather", ours.all_gather(mine()), held.flatten(0, 1)
    yield "reduce_scatter", ours.reduce_scatter(mine()), held.sum(dim=0).chunk(size)[rank]
    sent = [peer + 1 for peer in range(size)]
    found = ours.all_to_all(mine(sum(sent)), sent, [rank + 1] * size)
    yield "all_to_all", found, held[:, : sum(sent)].split(sent, dim=1)[rank].flatten(0, 1)
    if rank > 0:
        yield "receive", ours.receive(mine(), rank - 1), held[rank - 1]
    if rank < size - 1:
        ours.send(mine(), rank + 1)
