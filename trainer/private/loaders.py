"""torch's DataLoader, which does not show its workers."""

from typing import Any


def worker_processes(loader: Any) -> list[Any]:
    """Of a loader with persistent workers, so that they can be named in a stall, and killed."""
    return [] if loader._iterator is None else list(loader._iterator._workers)


def stop_workers(loader: Any) -> None:
    """torch does it only when Python collects the loader."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
