"""Progress bars."""

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[misc]
    """A bar without tqdm's monitor thread, which would outlive the engine."""

    monitor_interval = 0
