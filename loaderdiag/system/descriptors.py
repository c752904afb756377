"""Keeping a worker that is forked in mid-epoch from sharing the program's open files.

A shared file has one position for both. A shared lock or pipe stays open when the program closes
it, so that it cannot open its HDF5 file again, or waits for good on a child process.
"""

import os
import socket
import stat
import sys
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import psutil

from loaderdiag.errors import ignoring

_FOLDER = "/proc/self/fd"
_STDERR = 2


class Descriptor(NamedTuple):
    """An open descriptor and its file, since the number alone may be used again."""

    fd: int
    kind: int
    file: tuple[int, int]


def open_now() -> frozenset[Descriptor]:
    """Only Linux tells."""
    found = set()
    for name in os.listdir(_FOLDER) if sys.platform == "linux" else ():
        with ignoring(OSError):  # the listing's own is closed by now
            found.add(_describe(int(name)))
    return frozenset(found)


def to_detach(shared: frozenset[Descriptor] | None) -> list[Descriptor]:
    """Before the fork. `shared` is what the bare loader's workers have, or None without any.

    Other pipes stay, since queues and multiprocessing's resource tracker need theirs. So do the
    sockets of a loader that has workers, since torch may have connected one for them.
    """
    descriptors = open_now()
    streams = {each.file for each in descriptors if each.fd <= _STDERR}
    kinds = (stat.S_IFREG, stat.S_IFSOCK) if shared is None else (stat.S_IFREG,)
    pipes = _childrens_pipes() if descriptors else set()
    return [
        each
        for each in descriptors - (shared or frozenset())
        if each.file not in streams and (each.kind in kinds or each.file in pipes)
    ]


def _childrens_pipes() -> set[tuple[int, int]]:
    """Those that are the standard streams of a program that this one has started."""
    pipes = set()
    for child, fd in product(psutil.Process().children(), range(_STDERR + 1)):
        with ignoring(OSError):  # it has ended, or closed that stream
            status = os.stat(f"/proc/{child.pid}/fd/{fd}")
            if stat.S_ISFIFO(status.st_mode):
                pipes.add((status.st_dev, status.st_ino))
    return pipes


def detach(descriptors: list[Descriptor]) -> None:
    """In the worker. A use that would have been wrong then fails, and tuning stops."""
    for descriptor in descriptors:
        with suppress(OSError):
            if _describe(descriptor.fd) != descriptor:
                continue
            if descriptor.kind in (stat.S_IFSOCK, stat.S_IFIFO):
                _disconnect(descriptor.fd)
            elif descriptor.kind == stat.S_IFREG:
                _reopen(descriptor.fd)


def detach_files_being_read() -> None:
    """In a worker, so that its reading does not move the program's position in them."""
    files = [each for each in open_now() if each.kind == stat.S_IFREG]
    detach([each for each in files if _is_read_only(each.fd)])


def _is_read_only(fd: int) -> bool:
    import fcntl  # Windows has none

    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def _describe(fd: int) -> Descriptor:
    status = os.fstat(fd)
    return Descriptor(fd, stat.S_IFMT(status.st_mode), (status.st_dev, status.st_ino))


def _disconnect(fd: int) -> None:
    with socket.socket(socket.AF_UNIX) as unconnected:
        os.dup2(unconnected.fileno(), fd, inheritable=False)


def _reopen(fd: int) -> None:
    """With a position of its own and no lock. What is read and written can then only be read."""
    import fcntl  # Windows has none

    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    access = flags & os.O_ACCMODE
    appends = bool(flags & os.O_APPEND)
    is_log = access == os.O_WRONLY and not appends  # its writers need the shared position
    is_shared_memory = access == os.O_RDWR and not os.fstat(fd).st_nlink
    if is_log or is_shared_memory:
        return
    again = os.open(f"{_FOLDER}/{fd}", access | os.O_APPEND if appends else os.O_RDONLY)
    os.lseek(again, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(again, fd, inheritable=False)
    os.close(again)
