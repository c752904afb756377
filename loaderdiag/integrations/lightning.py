"""Logging the loader's figures from Lightning's Trainer."""

import sys
from importlib.util import find_spec
from typing import Any

from loaderdiag.integrations._figures import Figures

# The two packages do not take each other's callbacks.
if "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["LoaderdiagCallback"]


class LoaderdiagCallback(Callback):  # type: ignore[misc]
    """Logs the training loader's `recent()` figures every `log_every_n_steps` batches."""

    def __init__(self) -> None:
        self._figures, self._batches = Figures(), 0

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        every = trainer.log_every_n_steps
        if trainer.is_global_zero and every and self._batches % every == 0:
            figures = self._figures()
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(figures, step=trainer.global_step)
