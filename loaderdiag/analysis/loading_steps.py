"""The steps that an item goes through, in order, and each one's share of loading."""

from pathlib import PurePath
from typing import Literal, NamedTuple

from loaderdiag.analysis import schema
from loaderdiag.analysis.attribution import Stage
from loaderdiag.analysis.loader_profile import LoaderProfile
from loaderdiag.analysis.mechanism import MODULE_CALL, Sites, calls_of, largest_group
from loaderdiag.trace.probed import CallSite
from loaderdiag.trace.traced import Traced

Kind = Literal["line", "decoding", "transform", "other", "collate"]

# A smaller line is counted as "other". Transforms and decoding always have a row.
_NOTABLE_LINE = 0.03


class Step(NamedTuple):
    """A row of the pipeline's table."""

    name: str
    kind: Kind
    share: float
    sites: Sites


def steps_of(profile: LoaderProfile) -> list[Step]:
    """Empty if no item was traced."""
    groups: dict[tuple[Kind, str], Sites] = {}
    for site, share in profile.detailed_sites.items():
        if site.stage == Stage.GETITEM:
            groups.setdefault(_key(site), {})[site] = share
    if not groups:
        return []
    steps = []
    other: Sites = {}
    for (kind, name), sites in groups.items():
        share = sum(sites.values())
        if kind == "other" or (kind == "line" and share < _NOTABLE_LINE):
            other |= sites
        else:
            steps.append(
                Step(_with_call(name, sites) if kind == "line" else name, kind, share, sites)
            )
    steps = _in_order(steps, profile)
    if other:
        steps.append(Step("other", "other", sum(other.values()), other))
    custom = profile.probed.loader.collate_name
    share = profile.collate_s / profile.loading_s
    return [*steps, Step(f"collate ({custom})" if custom else "collate", "collate", share, {})]


def summarise(profile: LoaderProfile) -> list[schema.PipelineStep]:
    traced = profile.probed.traced
    item_s = profile.loading_s / max(profile.items_a_batch, 1)
    return [
        schema.PipelineStep(
            name=step.name,
            kind=step.kind,
            share=step.share,
            item_s=step.share * item_s,
            output_shape=_output_shape(step, traced),
            is_random=step.name in traced.transforms and traced.transforms[step.name].is_random,
        )
        for step in steps_of(profile)
    ]


def _key(site: CallSite) -> tuple[Kind, str]:
    if site.is_decoding:
        return "decoding", str(site.pillow_call)
    if site.transform:
        return "transform", site.transform
    if site.file:
        return "line", f"{PurePath(site.file).name}:{site.line}"
    return ("line", site.library_call) if site.library_call else ("other", "")


def _main_call(sites: Sites) -> str | None:
    """If most of a line's time is under one library call, or it names only one compiled one."""

    def call_of(site: CallSite) -> str | None:
        if not site.library_call and len(site.inner_calls) != 1:
            return None
        return next((call for call in calls_of(site) if not call.endswith(MODULE_CALL)), None)

    group = largest_group(sites, call_of)
    return call_of(next(iter(group))) if sum(group.values()) > sum(sites.values()) / 2 else None


def _with_call(place: str, sites: Sites) -> str:
    call = _main_call(sites)
    return f"{call} ({place})" if call and call != place else place


def _output_shape(step: Step, traced: Traced) -> list[int] | None:
    name = _main_call(step.sites) if step.kind == "line" else step.name
    output = traced.outputs.get(name or "")
    return list(output.shape) if output else None


def _in_order(steps: list[Step], profile: LoaderProfile) -> list[Step]:
    """By when the bulk of each first ran."""
    sites = list(profile.detailed_sites)

    def position(step: Step) -> float:
        bulk = max(step.sites, key=step.sites.__getitem__)
        if bulk.is_decoding and bulk.transform:  # just before the transform that needs the pixels
            return [site.transform for site in sites].index(bulk.transform) - 0.5
        return sites.index(bulk)

    steps = sorted(steps, key=position)
    # A transform that runs by chance may have been seen only after all the others.
    for name, facts in profile.probed.traced.transforms.items():
        names = [step.name for step in steps]
        if name in names and facts.follows in names:
            before = names.index(facts.follows)
            if any(step.kind == "transform" for step in steps[before + 1 : names.index(name)]):
                steps.insert(before + 1, steps.pop(names.index(name)))
    return steps
