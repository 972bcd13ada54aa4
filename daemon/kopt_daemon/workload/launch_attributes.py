"""What the text shows of a cooperative launch or one in clusters, where that launch cannot be run."""

import re
from collections.abc import Sequence

from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.launch import LaunchAttributes
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.host.scope import function_at
from kopt_daemon.source.launches.calls import call_sites
from kopt_daemon.source.launches.routes import Route, UnplannedError
from kopt_daemon.source.preprocessing.unit import recent_unit

_GRID_BARRIER = re.compile(r"%envreg[12]\b")
_USES_CLUSTERS = re.compile(r"%n?cluster|barrier\.cluster|\bmapa\b")
_COOPERATIVE = re.compile(r"LaunchCooperativeKernel|LaunchAttributeCooperative|LAUNCH_ATTRIBUTE_COOPERATIVE")
_CLUSTER = re.compile(r"LaunchAttribute\w*ClusterDimension|LAUNCH_ATTRIBUTE_\w*CLUSTER_DIMENSION")
_UNDECLARED = "No `__cluster_dims__` on the kernel declares it."


def _is_near_call(source: Source, kernel: Kernel, attribute: re.Pattern[str]) -> bool:
    """Whether a function that may launch the kernel through a call names the attribute."""
    for site in (each for view in source.views() for each in call_sites(view, kernel)):
        unit = recent_unit(site.source, kernel.project)
        function = function_at(unit, site.span.start)
        if function and attribute.search(unit.main.code, function.start, site.span.end):
            return True
    return False


def unseen_attributes(source: Source, kernel: Kernel, binary: Binary) -> LaunchAttributes:
    """For a launch that only an annotation gives. A grid-wide barrier works in no other than a cooperative one."""
    is_cooperative = _GRID_BARRIER.search(binary.ptx) or _is_near_call(source, kernel, _COOPERATIVE)
    return LaunchAttributes(cooperative=bool(is_cooperative))


def require_cluster_size(source: Source, kernel: Kernel, builds: Sequence[Build], routes: Sequence[Route]) -> None:
    """Raises `UnplannedError` if the kernel is launched in clusters and no build is."""
    ptx = "".join(build.binary.ptx for build in builds)
    is_declared = re.search(r"__cluster_dims__\s*\(\s*\w", source.text[kernel.span.start : kernel.name_span.start])
    is_given = any(build.plan.launcher and build.plan.launcher.attributes.cluster for build in builds)
    if is_declared or is_given or ".reqnctapercluster" in ptx:
        return
    units = [recent_unit(view, kernel.project) for view in source.views()]
    has_sites, has_run = any(each.site for each in routes), any(getattr(each, "call", None) for each in routes)
    # It may be launched through a helper or a pointer, or from code that kopt does not see.
    may_be_hidden = not has_sites or any(_CLUSTER.search(file.text) for unit in units for file in unit.files)
    is_seen = not has_run and _is_near_call(source, kernel, _CLUSTER)
    if is_seen or (may_be_hidden and _USES_CLUSTERS.search(ptx)):
        raise UnplannedError(
            f"`{kernel.name}` runs in clusters, whose size kopt cannot tell. {_UNDECLARED}"
        ).advise_capture()
