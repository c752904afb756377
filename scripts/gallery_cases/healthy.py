"""Workloads that must give no finding."""

import datasets
import h5py
import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, TensorDataset

from gallery_cases.case import Items, Job, after_waiting, case, scratch
from gallery_cases.system import photos
from gallery_cases.workers import Shards


@case(None)
def a_slow_loader_hidden_behind_compute():
    return Job(DataLoader(Items(160, after_waiting(20)), 4, num_workers=4), 40)


@case(None)
def photos_with_enough_workers():
    return Job(photos(2), 50)


@case(None)
def a_small_table_without_workers():
    return Job(DataLoader(TensorDataset(torch.rand(1600, 8)), 32, shuffle=True), 15)


@case(None)
def persistent_workers_over_many_epochs():
    return Job(DataLoader(range(40), 4, num_workers=2, persistent_workers=True), 20, epochs=6)


@case(None)
def an_evenly_sharded_stream():
    return Job(DataLoader(Shards([60] * 4), 4, num_workers=2), 25)


@case(None)
def hugging_face_rows():
    rows = datasets.Dataset.from_dict({"ids": [[index] * 16 for index in range(800)]})
    return Job(DataLoader(rows.with_format("torch"), 16, num_workers=1), 25)


@case(None)
def pandas_by_position():
    frame = pd.DataFrame(np.ones((400, 6)))
    return Job(DataLoader(Items(400, lambda i: np.array(frame.iloc[i])), 8, num_workers=1), 25)


@case(None)
def h5py_rows_with_prefetching():
    with h5py.File(scratch("plain.h5"), "w") as file:
        file["x"] = np.ones((400, 256), dtype="f4")

    def item(index):
        with h5py.File(scratch("plain.h5")) as file:
            return file["x"][index]

    return Job(DataLoader(Items(400, item), 8, num_workers=1), 25, wrap={"prefetch": True})


@case(None)
def real_training_on_the_cpu():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.Conv2d(32, 64, 3))
    data = TensorDataset(torch.rand(640, 3, 48, 48))
    return Job(DataLoader(data, 16), lambda batch: model(batch[0]).mean().backward())
