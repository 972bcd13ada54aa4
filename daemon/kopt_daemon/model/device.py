"""Facts about the device that ran a kernel."""

from kopt_daemon.model.base import Frozen

DEFAULT_ARCH = "sm_90"


class DeviceFacts(Frozen):
    id: str
    """`cpu`, or the GPU's index."""
    name: str
    uuid: str = ""
    arch: str = DEFAULT_ARCH
    """What to compile for. The CPU device analyses launches as the default architecture would run them."""
    multiprocessors: int = 0
    memory_bytes: int = 0
    l2_bytes: int = 0
    max_shared_bytes: int = 227 * 1024
    driver: str = ""
    toolkit: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.id != "cpu"


CPU = DeviceFacts(id="cpu", name="CPU")
