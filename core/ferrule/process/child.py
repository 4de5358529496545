"""The engine's own process. It serves one socket, and ends when its parent does."""

import logging
import os
import signal
import socket
import sys
import threading

from ferrule.process import messages
from ferrule.process.channel import Channel

logger = logging.getLogger("ferrule")


def _serve(channel: Channel) -> None:
    while (start := next(channel.receive(None), None)) is None:
        pass
    assert isinstance(start, messages.Start)
    config = start.config
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(start.log_level)

    # These import torch, which takes a while: by now the parent's death would be seen.
    from ferrule.discovery import Plugins
    from ferrule.executor.local import LocalExecutor
    from ferrule.models.checkpoint import Checkpoint
    from ferrule.process.loop import Loop
    from ferrule.worker.worker import Worker

    plugins = Plugins(config.platform)
    processors, platform = plugins.logits_processors(config), plugins.start()
    worker = Worker(config, Checkpoint(config), platform, plugins.families())
    channel.send(messages.Accepted())
    executor = LocalExecutor(worker, processors)
    dtype = str(worker.model.sizes.dtype).removeprefix("torch.")
    channel.send(messages.Loaded(executor.limits, platform.name, dtype))
    Loop(config, executor, channel).run()


def _end_with_parent() -> None:
    """Standard input is a pipe that the parent holds open and never writes to."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    # A service manager signals every process at once, and the parent may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _serve(channel)
    except ConnectionError:
        pass
    except Exception as error:
        channel.send(messages.Failed.of(error))
    finally:
        os._exit(1)  # without waiting for a device or a thread that may be stuck


if __name__ == "__main__":
    main()
