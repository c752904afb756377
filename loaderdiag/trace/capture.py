"""A trace's parts as the records of a capture. docs/capture.md describes the format."""

import dataclasses
import json
import re
from typing import Any

import numpy as np

from loaderdiag.trace import plain
from loaderdiag.trace.model import Epoch, Section, Step, Trace, Utilization
from loaderdiag.trace.probed import Batch
from loaderdiag.trace.tables import Table, table

SUFFIX = ".ldcap"
END = b'{"end":true}\n'
MAX_LOADERS = 1024
_MAX_COUNT = 1 << 20
_MAX_NESTING = 8
_NAME = re.compile(rf"rank(\d+)-run(\d+){re.escape(SUFFIX)}")
_TABLES: dict[str, Any] = {
    "epochs": Epoch,
    "steps": Step,
    "sections": Section,
    "utilization": Utilization,
    "batches": Batch,
}
_FACTS = ("setup", "section_names", "paths", "notes")
# These are large, and little is lost if they are a moment out of date.
_SAMPLED = ("probed", "surroundings")


def file_name(rank: int, run: int) -> str:
    return f"rank{rank}-run{run}{SUFFIX}"


def rank_and_run(name: str) -> tuple[int, int] | None:
    match = _NAME.fullmatch(name)
    return match and (int(match[1]), int(match[2]))


class Encoder:
    """For one loader. A fact is written only when it has changed."""

    def __init__(self, loader: int) -> None:
        self._loader = loader
        self._written: dict[str, Any] = {}

    def encode(self, part: Trace, with_sampled: bool) -> bytes | None:
        """None if there is nothing new."""
        rows = {name: getattr(part, name) for name in ("steps", "sections", "utilization")}
        rows["epochs"] = table(Epoch, part.epochs)
        rows["batches"] = part.probed.batches if part.probed else table(Batch)
        facts = {}
        for name in (*_FACTS, *_SAMPLED):
            value = getattr(part, name)
            if with_sampled or name in _FACTS or self._written.get(name) is None:
                value = plain.to_plain(value)
                if value != self._written.get(name):
                    facts[name] = self._written[name] = value
        counts = {name: len(rows[name]) for name in _TABLES}
        if not facts and not any(counts.values()):
            return None
        head = {"loader": self._loader, "rows": counts, "facts": facts}
        line = json.dumps(head, separators=(",", ":"), allow_nan=False).encode()
        return b"".join([line, b"\n", *(_packed(rows[name]) for name in _TABLES)])


class Decoder:
    """For one file."""

    def __init__(self) -> None:
        self._facts: dict[int, dict[str, Any]] = {}

    def decode(self, payload: bytes) -> tuple[int, Trace]:
        """The loader and its part. Raises ValueError for anything else."""
        line, _, body = payload.partition(b"\n")
        loader, counts, changed = _head(line)
        facts = self._facts.setdefault(loader, {})
        for name, value in changed.items():
            facts[name] = plain.from_plain(plain.fields_of(Trace)[name], value)
        rows: dict[str, Any] = {}
        at = 0
        for name, row_type in _TABLES.items():
            size = 8 * len(row_type._fields) * counts[name]
            rows[name], at = _unpacked(row_type, counts[name], body[at : at + size]), at + size
        if at != len(body) or "setup" not in facts:
            raise ValueError("a record does not hold what it says")
        batches, epochs = rows.pop("batches"), rows.pop("epochs").tolist()
        part = Trace(epochs=list(map(Epoch._make, epochs)), **rows, **facts)
        _check(part)
        probed = part.probed and dataclasses.replace(part.probed, batches=batches)
        return loader, dataclasses.replace(part, probed=probed)


def _head(line: bytes) -> tuple[int, dict[str, int], dict[str, Any]]:
    brackets = np.frombuffer(re.sub(rb'"(?:[^"\\]|\\.)*"?', b"", line), np.uint8)
    depths = np.cumsum(np.isin(brackets, list(b"[{")) * 1 - np.isin(brackets, list(b"]}")))
    if depths.max(initial=0) > _MAX_NESTING:
        raise ValueError(f"a record is nested over {_MAX_NESTING} deep")
    match json.loads(line):
        case {"loader": int(loader), "rows": dict(counts), "facts": dict(facts)} if (
            0 <= loader < MAX_LOADERS
            and counts.keys() == _TABLES.keys()
            and all(type(count) is int and count >= 0 for count in counts.values())
            and facts.keys() <= {*_FACTS, *_SAMPLED}
        ):
            return loader, counts, facts
    raise ValueError("a record is not of this format")


def _check(part: Trace) -> None:
    setup, sections = part.setup, part.sections
    counts = [setup.num_workers or 0, setup.cores or 0, setup.rank, setup.world_size]
    counts.append((part.probed and part.probed.loader.prefetch_factor) or 0)
    if not all(0 <= count <= _MAX_COUNT for count in counts):
        raise ValueError(f"a count of workers, cores or ranks is not from 0 to {_MAX_COUNT:,}")
    for column, limit in (("step", len(part.steps)), ("name", len(part.section_names))):
        if ((sections[column] < 0) | (sections[column] >= limit)).any():
            raise ValueError(f"a section has no {column}")


def _packed(rows: Table) -> bytes:
    """Each column's differences, with the bytes of equal weight together: mostly zeros."""
    columns = rows.view(np.int64).reshape(len(rows), rows.itemsize // 8).T
    steps = np.diff(columns, prepend=0)
    folded = np.ascontiguousarray((steps << 1) ^ (steps >> 63), "<i8")
    return folded.view(np.uint8).reshape(*folded.shape, 8).transpose(0, 2, 1).tobytes()


def _unpacked(row_type: Any, count: int, data: bytes) -> Table:
    width = len(row_type._fields)
    if len(data) != 8 * width * count:
        raise ValueError("a record has fewer rows than it says")
    planes = np.frombuffer(data, np.uint8).reshape(width, 8, count).transpose(0, 2, 1)
    folded = np.ascontiguousarray(planes).view("<u8").reshape(width, count)
    steps = (folded >> 1).astype(np.int64) ^ -(folded & 1).astype(np.int64)
    return table(row_type, np.cumsum(steps, axis=1).T)
