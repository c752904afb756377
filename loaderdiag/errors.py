"""How loaderdiag speaks up without stopping the training."""

import sys
import warnings


class LoaderdiagWarning(RuntimeWarning):
    """Something of ours did not work. The training is not affected."""


def warn(message: str) -> None:
    """Warn, and return even if the program has turned warnings into errors."""
    try:
        warnings.warn(f"loaderdiag: {message}", LoaderdiagWarning, stacklevel=2)
    except LoaderdiagWarning as warning:
        print(warning, file=sys.stderr)
