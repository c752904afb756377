"""The overhead benchmark's loop, for `traceml run`. The bare loop is timed before `init()`."""

import json
import sys
from pathlib import Path

import torch
import traceml_ai

from benchmarks import overhead


def blocks(steps, step, repeats):
    loader = overhead.make_loader(2 * steps)
    return [[overhead.step_us(loader, step)] for _ in range(repeats)]


def traced(model, step):
    def run(batch):
        with traceml_ai.trace_step(model):
            step(batch)

    return run


def main(out, repeats):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loops = {
        length: (steps, *overhead.make_step(busy_ms, backward, device))
        for length, (busy_ms, backward, steps) in overhead.LENGTHS.items()
    }
    bare = {length: blocks(steps, step, repeats) for length, (steps, _, step) in loops.items()}
    traceml_ai.init(mode="auto")
    timings = {
        length: list(zip(blocks(steps, traced(model, step), repeats), bare[length], strict=True))
        for length, (steps, model, step) in loops.items()
    }
    Path(out).write_text(json.dumps(timings))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
