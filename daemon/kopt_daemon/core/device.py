"""Facts about the device that ran a kernel."""

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.hardware import DEFAULT_ARCH, WARP, Architecture, architecture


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
    max_shared_bytes: int = architecture(DEFAULT_ARCH).max_shared_bytes
    threads_per_multiprocessor: int = 0
    blocks_per_multiprocessor: int = 0
    shared_bytes_per_multiprocessor: int = 0
    integrated: bool = False
    """Whether it uses the system's memory, as Orin, Thor and GB10 do."""
    virtual_memory: bool = True
    """Whether the driver can map memory at chosen addresses, and so leave unmapped guards around a buffer."""
    driver: str = ""
    toolkit: str = ""
    unconfined: tuple[str, ...] = ()
    """The protections that this system could not give the CPU device, where a kernel is native code."""

    @property
    def is_gpu(self) -> bool:
        return self.id != "cpu"

    @property
    def limits(self) -> Architecture:
        """The card's own figures, or with no card those of its architecture."""
        listed = architecture(self.arch)
        return listed._replace(
            max_warps=self.threads_per_multiprocessor // WARP or listed.max_warps,
            max_blocks=self.blocks_per_multiprocessor or listed.max_blocks,
            shared_kib=self.shared_bytes_per_multiprocessor // 1024 or listed.shared_kib,
        )

    def require_confinement(self) -> None:
        """Before a model is asked for code that would run here."""
        if self.unconfined:
            raise UnavailableError(
                f"This system cannot confine a model's code on the CPU device: {'; '.join(self.unconfined)}. "
                "Use a GPU, Linux 5.13 or later, or user namespaces, or set the model's provider to `none`."
            )

    def for_arch(self, arch: str) -> "DeviceFacts":
        """This card if it runs code for `arch`. Otherwise no card, whose figures come from tables."""
        is_present = self.is_gpu and self.arch.rstrip("af") == arch.rstrip("af")
        return (self if is_present else CPU).model_copy(update={"arch": arch})


CPU = DeviceFacts(id="cpu", name="CPU")
