"""Device memory, with and without unmapped guards around it."""

from cuda.bindings import driver

from kopt_daemon.runner.cuda.calls import checked

_GUARD = 256 << 20


class GuardedRegion:
    def __init__(self, device: int, size: int) -> None:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page: int = checked(driver.cuMemGetAllocationGranularity(properties, minimum))
        self.size = -(-size // page) * page
        handle = checked(driver.cuMemCreate(self.size, properties, 0))
        self.address = int(checked(driver.cuMemAddressReserve(self.size + 2 * _GUARD, 0, 0, 0))) + _GUARD
        checked(driver.cuMemMap(self.address, self.size, 0, handle, 0))
        checked(driver.cuMemRelease(handle))
        access = driver.CUmemAccessDesc()
        access.location.type = properties.location.type
        access.location.id = device
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(self.address, self.size, [access], 1))

    def close(self) -> None:
        checked(driver.cuCtxSynchronize())
        checked(driver.cuMemUnmap(self.address, self.size))
        checked(driver.cuMemAddressFree(self.address - _GUARD, self.size + 2 * _GUARD))


class ExactRegion:
    """An ordinary allocation, whose bounds compute-sanitizer knows to the byte."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(checked(driver.cuMemAlloc(size)))

    def close(self) -> None:
        checked(driver.cuMemFree(self.address))
