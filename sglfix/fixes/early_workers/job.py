"""What a launcher tells a spare: first what to import, and later which process to become."""

import pickle
import signal
import socket
from typing import Any, NamedTuple

from sglfix.fixes.early_workers.roles import Post

RESERVED_DESCRIPTORS = 512
"""A spare keeps the numbers below this free, as a worker's descriptors have its launcher's."""
_MOST_DESCRIPTORS = 250


class Briefing(NamedTuple):
    post: Post
    preparation: dict[str, Any]
    """For multiprocessing: the search path, the arguments and the main module."""
    environment_setters: list[tuple[str, str]]
    """The file and the name of each function in which the launcher sets variables."""


class Job(NamedTuple):
    command: list[str]
    environ: dict[str, str]
    limits: dict[int, tuple[int, int]]
    descriptors: list[int]
    """The numbers that the descriptors sent with it must have."""
    ignored_signals: set[int]


def ignored_signals() -> set[int]:
    """A new program inherits these. It inherits no handler."""
    return {each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN}


def send(channel: socket.socket, job: Job) -> None:
    socket.send_fds(channel, [b"\0"], job.descriptors)
    channel.sendall(pickle.dumps(job))
    channel.close()


def receive(channel: socket.socket) -> tuple[Job, list[int]] | None:
    """None if the launcher has hung up."""
    with channel, channel.makefile("rb") as stream:
        start, descriptors, _, _ = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)
        return (pickle.load(stream), descriptors) if start else None
