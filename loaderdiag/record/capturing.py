"""Writing a process's measurements to its capture file, from a thread that never calls CUDA."""

from __future__ import annotations

import atexit
import contextlib
import errno
import itertools
import multiprocessing.util
import os
import tempfile
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from loaderdiag.errors import warn
from loaderdiag.trace import capture, framing
from loaderdiag.trace.model import Trace

if TYPE_CHECKING:
    from loaderdiag.record.recorder import Recorder

FLUSH_EVERY_S = 0.8
# Sampled facts are written after this share of the capture's age, and at least once a minute.
_SAMPLED_SHARE, _SAMPLED_EVERY_S = 0.1, 60
# Parts that may wait for a disk that does not answer.
_BACKLOG = 16
_LAST_WRITE_S = 5
_FULL = errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)

_by_folder: dict[Path, Capture] = {}


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    """Made now, so that a bad path is an error before the training starts."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"capture must name a folder, not {folder!r}")
    path = Path(folder).resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        if error.errno in _FULL:  # that stops the recording, and not the training
            return path
        reason = "it is a file" if path.is_file() else error.strerror
        raise type(error)(f"Cannot record into '{folder}': {reason}.") from None
    return path


def capture_in(folder: Path) -> Capture:
    if folder not in _by_folder:
        _by_folder[folder] = Capture(folder)
    return _by_folder[folder]


def close_all() -> None:
    while _by_folder:
        _by_folder.popitem()[1].close()


class Channel:
    """One loader's way into the file."""

    def __init__(self, owner: Capture, loader: int) -> None:
        self.owner, self.encoder = owner, capture.Encoder(loader)
        self.parts: deque[Trace] = deque()

    def put(self, part: Trace) -> None:
        if len(self.parts) >= _BACKLOG:
            self.owner.fail("the disk does not keep up")
        if self.owner.failure is None:
            self.parts.append(part)


class Capture:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Which of this rank's runs in the folder it is, once the file is open.
        self.run: int | None = None
        self.failure: str | None = None
        self._channels: dict[Recorder, Channel] = {}
        self._ids = itertools.count()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def join(self, recorder: Recorder, rank: int) -> Channel:
        channel = Channel(self, number := next(self._ids))
        if number >= capture.MAX_LOADERS:
            self.fail(f"it holds {capture.MAX_LOADERS:,} loaders: wrap each once, not each epoch")
        if self.failure is None:
            self._channels[recorder] = channel
            if self._thread is None:
                self._start(rank)
        return channel

    def close(self) -> None:
        """On the loop's thread, which alone may ask the GPU about the last steps."""
        for recorder in list(self._channels):
            recorder.finish()
        self._closing.set()
        if self._thread is not None:
            self._thread.join(_LAST_WRITE_S)

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = f"Recording into '{self.folder}' stopped: {reason}."
            self._channels = {}
            warn(f"{self.failure} The training goes on.")

    def _start(self, rank: int) -> None:
        try:
            fd = self._create(rank)
        except OSError as error:
            return self.fail(error.strerror or repr(error))
        thread = threading.Thread(target=self._run, args=(fd,), name="loaderdiag capture")
        thread.daemon = True
        try:
            thread.start()
        except RuntimeError as error:
            os.close(fd)
            return self.fail(str(error))
        self._thread = thread
        atexit.register(close_all)
        # A process of `multiprocessing` that was forked ends without `atexit`.
        multiprocessing.util.Finalize(None, close_all, exitpriority=0)
        return None

    def _create(self, rank: int) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
        known = filter(None, map(capture.rank_and_run, os.listdir(self.folder)))
        run = max((run for owner, run in known if owner == rank), default=0)
        while True:
            run += 1
            try:
                fd = os.open(self.folder / capture.file_name(rank, run), flags, 0o666)
            except FileExistsError:
                continue
            self.run = run
            return fd

    def _run(self, fd: int) -> None:
        start_s = sampled_s = time.monotonic()
        try:
            _write(fd, framing.FIRST_LINE)
            while self.failure is None:
                last, now_s = self._closing.wait(FLUSH_EVERY_S), time.monotonic()
                due_s = sampled_s + min((now_s - start_s) * _SAMPLED_SHARE, _SAMPLED_EVERY_S)
                sampled_s = now_s if last or now_s >= due_s else sampled_s
                for recorder, channel in list(self._channels.items()):
                    self._flush(fd, recorder, channel, sampled_s == now_s)
                if last:
                    return _write(fd, framing.frame(capture.END))
        except Exception as error:
            self.fail(getattr(error, "strerror", None) or repr(error))
        finally:
            with contextlib.suppress(OSError):  # a network disk may report a failed write here
                os.close(fd)
        return None

    def _flush(self, fd: int, recorder: Recorder, channel: Channel, with_sampled: bool) -> None:
        is_over = recorder.is_over()
        recorder.hand_over()
        while channel.parts:
            if payload := channel.encoder.encode(channel.parts.popleft(), with_sampled or is_over):
                _write(fd, framing.frame(payload))
        if is_over:
            self._channels.pop(recorder, None)


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


if hasattr(os, "register_at_fork"):  # a child has no thread, and must not end its parent's file
    os.register_at_fork(after_in_child=_by_folder.clear)
