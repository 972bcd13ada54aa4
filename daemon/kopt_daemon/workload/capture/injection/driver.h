// The CUDA driver, as the host program already loaded it. Looking it up at run time lets this build with no driver.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

// Two steps, so that cuda.h's macros add their version suffixes before the name becomes a string.
#define KOPT_SPELLED(name) #name
#define DRIVER(name, ...)                                                                 \
    [&] {                                                                                 \
        static auto resolved = (decltype(&name))kopt::driver_symbol(KOPT_SPELLED(name)); \
        return resolved && resolved(__VA_ARGS__) == CUDA_SUCCESS;                         \
    }()

namespace kopt {

inline void* driver_symbol(const char* name) {
    static void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    return library ? dlsym(library, name) : nullptr;
}

struct Allocation {
    CUdeviceptr base;
    size_t size;
};

// A pool that grows by mapping pages (PyTorch's expandable segments) reports each mapping alone, so they are joined.
inline std::optional<Allocation> allocation_at(CUdeviceptr address) {
    Allocation found;
    if (!address || !DRIVER(cuMemGetAddressRange, &found.base, &found.size, address)) return {};
    CUdeviceptr start = 0;
    size_t reserved = 0;
    DRIVER(cuPointerGetAttribute, &start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address);
    DRIVER(cuPointerGetAttribute, &reserved, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address);
    for (Allocation next; found.base + found.size < start + reserved; found.size += next.size) {
        CUdeviceptr end = found.base + found.size;
        if (!DRIVER(cuMemGetAddressRange, &next.base, &next.size, end) || next.base != end || !next.size) break;
    }
    return found;
}

// The runtime launches a CUkernel, and a program on the driver API a CUfunction, through the same parameter.
inline CUfunction function_of(CUfunction handle) {
    CUmodule module;
    CUfunction function = handle;
    if (!DRIVER(cuFuncGetModule, &module, handle)) DRIVER(cuKernelGetFunction, &function, (CUkernel)handle);
    return function;
}

inline const char* name_of(CUfunction handle) {
    const char* name = nullptr;
    return DRIVER(cuFuncGetName, &name, function_of(handle)) ? name : nullptr;
}

struct Parameter {
    size_t offset, size;
};

inline std::vector<Parameter> parameters_of(CUfunction handle) {
    std::vector<Parameter> found;
    for (Parameter next; DRIVER(cuFuncGetParamInfo, handle, found.size(), &next.offset, &next.size);) {
        found.push_back(next);
    }
    if (!found.empty()) return found;
    for (Parameter next; DRIVER(cuKernelGetParamInfo, (CUkernel)handle, found.size(), &next.offset, &next.size);) {
        found.push_back(next);
    }
    return found;
}

// A launch passes either a pointer to each argument, or all of them packed behind `extra`.
inline std::vector<std::string> argument_bytes(void** pointers, void** extra, const std::vector<Parameter>& parameters) {
    const char* packed = nullptr;
    for (void** option = extra; option && option[0] != CU_LAUNCH_PARAM_END; option += 2) {
        if (option[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = (const char*)option[1];
    }
    std::vector<std::string> arguments;
    if (!pointers && !packed) return arguments;
    for (auto [offset, size] : parameters) {
        arguments.emplace_back(packed ? packed + offset : (const char*)pointers[arguments.size()], size);
    }
    return arguments;
}

// While it lives, this thread's calls do not break a graph that another stream is capturing.
class RelaxedCapture {
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;

public:
    RelaxedCapture() { DRIVER(cuThreadExchangeStreamCaptureMode, &mode_); }
    ~RelaxedCapture() { DRIVER(cuThreadExchangeStreamCaptureMode, &mode_); }
};

inline std::optional<bool> is_building_graph(CUstream stream) {
    CUstreamCaptureStatus status;
    if (!DRIVER(cuStreamIsCapturing, stream, &status)) return {};
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// In the launch's own stream, so that the bytes are those which the kernel will see.
inline std::optional<std::string> read_memory(CUdeviceptr address, size_t size, CUstream stream) {
    std::string bytes(size, '\0');
    if (!DRIVER(cuMemcpyAsync, (CUdeviceptr)bytes.data(), address, size, stream)) return {};
    if (!DRIVER(cuStreamSynchronize, stream)) return {};
    return bytes;
}

}  // namespace kopt
