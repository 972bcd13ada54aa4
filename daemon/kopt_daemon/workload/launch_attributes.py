"""Whether an original's launch is cooperative, and the size of its clusters."""

import re
from collections.abc import Sequence

from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.launch import LaunchAttributes
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.launches.routes import Route, UnplannedError
from kopt_daemon.source.launches.runtime_calls import CLUSTER_ATTRIBUTE, runtime_calls
from kopt_daemon.source.preprocessing.unit import recent_unit

_GRID_BARRIER = re.compile(r"%envreg[12]\b")
_USES_CLUSTERS = re.compile(r"%n?cluster|barrier\.cluster|\bmapa\b")
_UNDECLARED = "No `__cluster_dims__` on the kernel declares it."


def site_attributes(route: Route, card: DeviceFacts) -> LaunchAttributes:
    if route.site is None:
        return LaunchAttributes()
    cluster = None
    if route.site.cluster:
        scope = route.scope_at(route.chain, route.unit, card)
        texts = [scope.names.translate(each) for each in route.site.cluster]
        cluster = [scope.values.constant(each) for each in texts]
        if None in cluster or any(each.is_typical for each in scope.values.reach(texts)):
            raise UnplannedError(f"The cluster's size at {route.place} is no constant. {_UNDECLARED}").advise_capture()
    return LaunchAttributes.model_validate({"cluster": cluster, "cooperative": route.site.cooperative})


def unseen_attributes(source: Source, kernel: Kernel, binary: Binary) -> LaunchAttributes:
    """For a launch that only an annotation gives. A grid-wide barrier works in no other than a cooperative one."""
    calls = (call for view in source.views() for call in runtime_calls(recent_unit(view, kernel.project), kernel))
    return LaunchAttributes(cooperative=bool(_GRID_BARRIER.search(binary.ptx)) or any(c.is_cooperative for c in calls))


def require_cluster_size(source: Source, kernel: Kernel, builds: Sequence[Build], has_sites: bool) -> None:
    """Raises `UnplannedError` if the kernel is launched in clusters and no build is."""
    ptx = "".join(build.binary.ptx for build in builds)
    is_declared = re.search(r"__cluster_dims__\s*\(\s*\w", source.text[kernel.span.start : kernel.name_span.start])
    is_given = any(build.plan.launcher and build.plan.launcher.attributes.cluster for build in builds)
    if is_declared or is_given or ".reqnctapercluster" in ptx:
        return
    units = [recent_unit(view, kernel.project) for view in source.views()]
    # It may be launched through a helper or a pointer, or from code that kopt does not see.
    may_be_hidden = not has_sites or any(CLUSTER_ATTRIBUTE.search(file.text) for unit in units for file in unit.files)
    is_seen = any(call.has_cluster for unit in units for call in runtime_calls(unit, kernel))
    if is_seen or (may_be_hidden and _USES_CLUSTERS.search(ptx)):
        raise UnplannedError(
            f"`{kernel.name}` runs in clusters, whose size kopt cannot tell. {_UNDECLARED}"
        ).advise_capture()
