"""Keeping a trial's workers from using up what the training has yet to read."""

from loaderdiag.loaders.rebuild import ChainedWorkerInit
from loaderdiag.system import descriptors


class OwnFilePositions(ChainedWorkerInit):
    """A forked worker would share its position in each open file with the program."""

    def __call__(self, worker: int) -> None:
        descriptors.detach_files_being_read()
        super().__call__(worker)
