"""What is done to an engine between its steps: sleeping, waking, and giving it new weights."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor

from ferrule.checks import checked
from ferrule.engine.engine import Engine
from ferrule.errors import FerruleError
from ferrule.worker.custody import NewWeights, gathered
from ferrule.worker.worker import Worker

Tag = Literal["weights", "kv_cache", "scheduling"]


def sleep(engine: Engine, worker: Worker, level: int) -> None:
    """Any requests wait, to be computed again. Level 2 does not keep the weights on the host."""
    keep = checked("level", level, Literal[1, 2]) == 1
    engine.start_over()
    worker.sleep(keep)


def wake_up(worker: Worker, tags: Sequence[str] | None) -> None:
    wanted = checked("tags", tags, list[Tag] | None) or ["weights", "kv_cache"]
    worker.wake_up("weights" in wanted, "kv_cache" in wanted)


def update_weights(
    engine: Engine, worker: Worker, new: NewWeights | Iterable[tuple[str, Tensor]]
) -> None:
    """Requests that are running go on, with their cache computed again from the new weights."""
    if worker.custody.is_away:
        raise FerruleError('the weights are asleep: first call wake_up(tags=["weights"])')
    staged = worker.stage(gathered(new))
    engine.start_over()
    worker.update(staged)


def obstacle(worker: Worker) -> str | None:
    """Why no step can run, if none can."""
    if worker.is_sleeping:
        return "the engine is asleep: call wake_up"
    if (name := worker.custody.lacking) is not None:
        return (
            f"the engine lacks some of its weights, such as {name}, after a sleep at level 2 or "
            "an update that failed or is unfinished: give them with update_weights"
        )
    return None
