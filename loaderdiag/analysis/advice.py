"""What to try next, when no rule has found a cause."""

from loaderdiag.analysis.figures import Figures
from loaderdiag.trace.model import Setup


def next_step(figures: Figures, setup: Setup) -> str | None:
    verdict, parts = figures["verdict"], figures["breakdown_s"]
    if verdict == "too-short":
        return "Run more steps, then ask for the report again."
    if verdict == "compute":
        return "Leave the loader as it is. loaderdiag.section() shows where a step's time goes."
    if verdict == "copy":
        if setup.prefetch or not setup.moves_batches:
            return "Send fewer bytes, such as uint8 images that are converted on the GPU."
        return "Pass prefetch=True to wrap(), and pin_memory=True to the DataLoader."
    if verdict != "input":
        return None
    if parts["startup"] > parts["data_stall"]:
        return "Most of the loss is start-up, which longer epochs would spread thinner."
    if figures["what_if"]:
        return "Try the first row of the what-if table."
    return "Make each batch cheaper to load."
