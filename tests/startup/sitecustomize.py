"""Python runs this at the start of each process that a test starts, since conftest.py puts a copy on PYTHONPATH.

It spares the tests of commands, editors and searches two costs that are not their subject. The gate's own tests run
it in their process, and the editor tests and the demo run kopt as it is.
"""

import functools
import os
import sys
from importlib.machinery import PathFinder

SHARED_HOME = ""
"""Each copy names its own."""


def source(shared_home):
    with open(__file__) as file:  # noqa: PTH123
        return file.read().replace('SHARED_HOME = ""', f"SHARED_HOME = {str(shared_home)!r}", 1)


def after_import(module_name, change):
    """Calls `change` with the module, if this process ever imports it."""

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name != module_name:
                return None
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), change(module))
            return spec

    sys.meta_path.insert(0, Finder)


def without_long_sizes(module):
    """The gate's generators, but for the CPU device's cases of millions of threads: half of a small kernel's trial."""

    async def on_a_gpu(context):
        if context.on_gpu:
            async for case in module.shapes.long_sizes(context):
                yield case

    return tuple(
        each._replace(generate=on_a_gpu) if each.generate is module.shapes.long_sizes else each
        for each in module.GENERATORS
    )


def _shorten_gate(module):
    module.GENERATORS = without_long_sizes(module)


def _share_runtime(module):
    """The CPU device's runtime and header hold nothing of a user's, and every new KOPT_HOME would build them."""

    def shared_folder(*parts):
        (folder := module.Path(SHARED_HOME, *parts)).mkdir(parents=True, exist_ok=True)
        return folder

    module.state_folder = shared_folder


def _share_support_kernels(module):
    build = module.cpu_support

    @functools.wraps(build)
    def shared():
        own = dict(os.environ)
        os.environ["KOPT_HOME"] = SHARED_HOME
        try:
            return build()
        finally:
            del os.environ["KOPT_HOME"]
            os.environ.update(own)

    module.cpu_support = shared


if __name__ == "sitecustomize":
    after_import("kopt_daemon.targets.cuda.cases.generators", _shorten_gate)
    after_import("kopt_daemon.toolchain.host_compiler", _share_runtime)
    after_import("kopt_daemon.devices.support_kernels", _share_support_kernels)
