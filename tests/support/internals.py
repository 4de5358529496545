"""The few facts about an `LLM` that its public interface does not show."""


def limits(llm):
    return _engine(llm).scheduler.limits


def num_preemptions(llm):
    return _engine(llm).scheduler.num_preemptions


def holds_nothing(llm):
    """Whether no request is left, and every block is free or evictable."""
    scheduler = _engine(llm).scheduler
    return not scheduler.sequences and scheduler.pool.num_free == scheduler.limits.num_blocks


def leave_room(llm, requests, length):
    """Takes blocks out of the pool, until so many requests cannot all pass this length."""
    pool, sizes = _engine(llm).scheduler.pool, limits(llm)
    entries = -(-length // sizes.block_size)
    each = sum(group.width * (1 if group.recurrent else entries) for group in sizes.groups)
    pool.allocate(pool.num_free - requests * each)


def blocks_held(llm):
    return limits(llm).num_blocks - _engine(llm).scheduler.pool.num_free


def worker(llm):
    return llm._pipeline.executor.worker


def intake(llm):
    return llm._pipeline.intake


def capture_all(llm):
    """As an engine in a child process does before it is ready."""
    llm._pipeline.executor.runner.graphs.capture_all()


def _engine(llm):
    return llm._pipeline.engine
