"""Autotuning's changes of pinning and transport on a real GPU."""

import pytest
import torch
from torch.utils.data import DataLoader

import loaderdiag
from tests.autotune_helpers import steered, to
from tests.helpers import Items, numbered

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("forking"),
    pytest.mark.filterwarnings("ignore:loaderdiag. autotune"),
]


@pytest.mark.parametrize(("device", "prefetch"), [(None, False), ("cuda", False), ("cuda", True)])
def test_pinning_and_transport_change_in_mid_epoch(device, prefetch):
    torch.zeros(1, device="cuda")
    changes = [
        {},
        {"num_workers": 2, "pin_memory": True},
        {"num_workers": 1, "pin_memory": True, "prefetch": True},
        {"num_workers": 2, "prefetch": True},
    ]
    steps = iter(range(99))
    bare = DataLoader(Items(90, numbered), 2)
    with loaderdiag.wrap(bare, device, prefetch=prefetch, autotune=True) as loader:
        with steered(lambda policy: to(**changes[min(next(steps) // 10, 3)])(policy)):
            values = torch.cat([batch[:, 0].cuda(non_blocking=True) for batch, _ in loader])
        summary = loader.report().to_dict()
    print(summary["config_changes"])
    assert values.tolist() == list(range(90))
    assert len(summary["config_changes"]) == 3, summary["notes"]


def on_the_gpu(index):
    return torch.tensor(index, device="cuda").cpu()


def test_a_dataset_that_uses_cuda_goes_back_to_no_workers():
    loader = loaderdiag.wrap(DataLoader(Items(12, on_the_gpu)), autotune=True)
    with steered(to(num_workers=2)):
        assert [int(batch) for batch in loader] == list(range(12))
    notes = loader.report().to_dict()["notes"]
    print(notes)
    assert any("Autotuning has stopped" in note for note in notes)
