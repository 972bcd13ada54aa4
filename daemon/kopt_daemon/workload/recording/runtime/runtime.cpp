// Registration, launches and device queries. KOPT_DEVICE names the file that device_file.py writes.
#include "runtime.h"

#include <cuda_occupancy.h>

#include <cstdlib>
#include <cstring>
#include <fstream>

namespace kopt {
namespace {

struct Device {
    cudaDeviceProp card = {};
    int true_major, true_minor;  // They differ from the card's where it runs the code of another architecture.
    std::map<std::string, RegisteredKernel> built;
    std::map<const void*, RegisteredKernel> kernels;

    Device() {
        std::ifstream file(getenv("KOPT_DEVICE"));
        cudaDeviceProp& p = card;
        file >> p.major >> p.minor >> true_major >> true_minor >> p.multiProcessorCount >> p.maxThreadsPerMultiProcessor >>
            p.maxBlocksPerMultiProcessor >> p.sharedMemPerMultiprocessor >> p.sharedMemPerBlockOptin >>
            p.reservedSharedMemPerBlock >> p.l2CacheSize >> p.totalGlobalMem;
        strcpy(p.name, "kopt");
        p.warpSize = 32, p.sharedMemPerBlock = 48 << 10, p.totalConstMem = 64 << 10;
        p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
        p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
        p.maxGridSize[0] = 0x7fffffff, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
        p.memPitch = 0x7fffffff, p.textureAlignment = 512, p.texturePitchAlignment = 32;
        p.cooperativeLaunch = p.concurrentKernels = p.unifiedAddressing = p.canMapHostMemory = 1;
        p.managedMemory = p.concurrentManagedAccess = p.memoryPoolsSupported = 1, p.clusterLaunch = p.major >= 9;
        for (RegisteredKernel kernel; file >> kernel.symbol; kernel = {}) {
            cudaFuncAttributes& a = kernel.attributes;
            size_t count;
            file >> a.numRegs >> a.sharedSizeBytes >> a.localSizeBytes >> a.maxThreadsPerBlock >> count;
            kernel.parameters.resize(count);
            for (size_t& size : kernel.parameters) file >> size;
            built[kernel.symbol] = kernel;
        }
    }
};

// Never destroyed: a program's own destructors may still call the runtime.
Device& device() {
    static Device* one = new Device;
    return *one;
}

std::vector<cudaLaunchConfig_t>& pushed() {
    thread_local std::vector<cudaLaunchConfig_t> stack;  // An argument of a launch may itself launch.
    return stack;
}

cudaError_t launch(const void* function, const cudaLaunchConfig_t& config, void** arguments) {
    const RegisteredKernel* kernel = kernel_at(function);
    return kernel ? on_launch({*kernel, config, arguments}) : cudaErrorInvalidDeviceFunction;
}

}  // namespace

const cudaDeviceProp& card() { return device().card; }

std::map<const void*, RegisteredKernel>& kernels() { return device().kernels; }

RegisteredKernel* kernel_at(const void* function) {
    auto found = device().kernels.find(function);
    return found == device().kernels.end() ? nullptr : &found->second;
}

std::map<const void*, RegisteredVariable>& variables() {
    static auto* all = new std::map<const void*, RegisteredVariable>;
    return *all;
}

}  // namespace kopt

using namespace kopt;

extern "C" {

// What the code that nvcc generates calls: see crt/host_runtime.h.
void** __cudaRegisterFatBinary(void* image) { return new void*(image); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void** module, const char* host, char*, const char* symbol, ...) {
    RegisteredKernel& kernel = device().kernels[host] = device().built[symbol];
    kernel.symbol = symbol, kernel.module = module;
    kernel.attributes.ptxVersion = kernel.attributes.binaryVersion = 10 * card().major + card().minor;
    kernel.attributes.maxDynamicSharedSizeBytes = card().sharedMemPerBlock - kernel.attributes.sharedSizeBytes;
}

void __cudaRegisterVar(void** module, char* host, char*, const char* symbol, int, size_t size, int is_constant, int) {
    variables()[host] = {symbol, module, size, is_constant != 0};
}

void __cudaRegisterManagedVar(void** module, void** host, char*, const char* symbol, int, size_t size, ...) {
    *host = calloc(size, 1);
    variables()[*host] = {symbol, module, size, false, *host};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return pushed().push_back({grid, block, shared, stream}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
    cudaLaunchConfig_t config = pushed().back();
    *grid = config.gridDim, *block = config.blockDim, *shared = config.dynamicSmemBytes;
    *(cudaStream_t*)stream = config.stream;
    return pushed().pop_back(), cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
    return *kernel = (cudaKernel_t)function, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
    return launch(kernel, {grid, block, shared, stream}, arguments);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
    return launch(function, {grid, block, shared, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
    return launch(function, *config, arguments);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                                        cudaStream_t stream) {
    cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
    cooperative.val.cooperative = 1;
    return launch(function, {grid, block, shared, stream, &cooperative, 1}, arguments);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
    const RegisteredKernel* kernel = kernel_at(function);
    return kernel ? (*attributes = kernel->attributes, cudaSuccess) : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
    RegisteredKernel* kernel = kernel_at(function);
    if (!kernel) return cudaErrorInvalidDeviceFunction;
    cudaFuncAttributes& own = kernel->attributes;
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) own.nonPortableClusterSizeAllowed = value;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (value < 0 || value + own.sharedSizeBytes > card().sharedMemPerBlockOptin) return cudaErrorInvalidValue;
    return own.maxDynamicSharedSizeBytes = value, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function, int threads,
                                                                   size_t shared, unsigned) {
    const RegisteredKernel* kernel = kernel_at(function);
    if (!kernel) return cudaErrorInvalidDeviceFunction;
    cudaOccDeviceProp properties = card();
    properties.computeMajor = device().true_major, properties.computeMinor = device().true_minor;
    cudaOccFuncAttributes attributes = kernel->attributes;
    cudaOccDeviceState state;
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &properties, &attributes, &state, threads, shared)) {
        return cudaErrorInvalidValue;
    }
    return *blocks = result.activeBlocksPerMultiprocessor, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int threads, size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, 0);
}

cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
    return index ? cudaErrorInvalidDevice : (*properties = card(), cudaSuccess);
}

// One that is not listed fails, since any answer would be invented.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
    const cudaDeviceProp& p = card();
    static const std::map<cudaDeviceAttr, size_t> known = {
        {cudaDevAttrComputeCapabilityMajor, p.major},
        {cudaDevAttrComputeCapabilityMinor, p.minor},
        {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
        {cudaDevAttrWarpSize, p.warpSize},
        {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
        {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
        {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
        {cudaDevAttrMaxBlockDimX, p.maxThreadsDim[0]},
        {cudaDevAttrMaxBlockDimY, p.maxThreadsDim[1]},
        {cudaDevAttrMaxBlockDimZ, p.maxThreadsDim[2]},
        {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
        {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
        {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
        {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
        {cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor},
        {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
        {cudaDevAttrReservedSharedMemoryPerBlock, p.reservedSharedMemPerBlock},
        {cudaDevAttrTotalConstantMemory, p.totalConstMem},
        {cudaDevAttrL2CacheSize, p.l2CacheSize},
        {cudaDevAttrCooperativeLaunch, p.cooperativeLaunch},
        {cudaDevAttrClusterLaunch, p.clusterLaunch},
        {cudaDevAttrManagedMemory, p.managedMemory},
        {cudaDevAttrConcurrentManagedAccess, p.concurrentManagedAccess},
        {cudaDevAttrMemoryPoolsSupported, p.memoryPoolsSupported},
        {cudaDevAttrComputeMode, cudaComputeModeDefault},
    };
    auto found = known.find(attribute);
    return index || found == known.end() ? cudaErrorInvalidValue : (*value = found->second, cudaSuccess);
}

}  // extern "C"
