"""Whether this process, or any that it has started, computes or moves data."""

import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil

# An idle process stays below these, although its threads poll.
_BUSY_CORES, _BUSY_BYTES_A_SECOND = 0.1, 20_000
_SAMPLE_SECONDS = 1.0
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's `tcp_info`
Usage = dict[object, tuple[float, int]]
"""Seconds of computing and bytes moved so far, by process or connection."""


class Activity:
    """Only the thread that polls it is left out."""

    def __init__(self) -> None:
        self._sample: tuple[float, Usage] | None = None

    def forget(self) -> None:
        self._sample = None

    def is_busy(self) -> bool:
        """Since the last sample. Between two samples the answer is no."""
        now, earlier = time.monotonic(), self._sample
        if earlier and now - earlier[0] < _SAMPLE_SECONDS:
            return False
        self._sample = now, (used := _by_process() | _by_connection())
        if earlier is None:
            return False
        cpu, moved = (sum(own[i] - earlier[1].get(key, (0, 0))[i] for key, own in used.items()) for i in (0, 1))
        return cpu > _BUSY_CORES * (now - earlier[0]) or moved > _BUSY_BYTES_A_SECOND * (now - earlier[0])


def _by_process() -> Usage:
    me, used = psutil.Process(), Usage()
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.Error):
            counters = process.io_counters() if psutil.LINUX and hasattr(process, "io_counters") else None
            seconds, moved = sum(process.cpu_times()[:4]), counters.read_chars + counters.write_chars if counters else 0
            if process is me:
                seconds, moved = seconds - time.thread_time(), moved and moved - _read_by_this_thread()
            used[process.pid] = seconds, moved
    return used


def _read_by_this_thread() -> int:
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def _by_connection() -> Usage:
    """Linux leaves what comes through `recv` out of a process's counters, and a download may go into memory."""
    used = Usage()
    for connection in psutil.Process().net_connections("tcp") if psutil.LINUX else ():
        # With this flag, Python leaves the descriptor's blocking mode as it is.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError, struct.error), socket.fromfd(connection.fd, connection.family, kind) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            used[connection.laddr, connection.raddr] = 0, _BYTES_RECEIVED.unpack(info)[0]
    return used
