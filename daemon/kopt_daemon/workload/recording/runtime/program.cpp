// The half of the recording runtime for a whole program. Device memory is host memory, no kernel runs, and launches go to
// the recorder that `kopt capture` uses. That asks the driver, so this library is named libcuda.so.1 and answers it too.
#include <signal.h>
#include <sys/mman.h>

#include <fstream>

#include "../../capture/injection/recorder.h"
#include "runtime.h"

namespace kopt {
namespace {

// Bytes past these in one allocation are not kept, which bounds the run's time and memory.
constexpr size_t KEPT_BYTES = 256 << 20, PITCH = 512, PAGE = 4096, COUNTER_BYTES = 64;
constexpr unsigned SECONDS_AFTER_LAST_KERNEL = 1;

struct Block {
    size_t size;
    bool is_hosts = false;  // Managed or pinned: the host writes it with no call.
    bool is_stale = false;  // A kernel or a library could have written it since the host did.
    bool is_output = false;  // The launch in hand can write it.
};

struct State {
    Journal journal{getenv("KOPT_CAPTURE_FOLDER")};
    Recorder recorder{journal, limits_from_environment()};
    std::recursive_mutex lock;
    std::map<uintptr_t, Block> blocks;
    std::set<std::string> launched;
    const RegisteredKernel* current = nullptr;
    std::set<std::pair<std::string, size_t>> read_only;  // A kernel, and the place of a parameter.
    uint32_t launches = 0, textures = 0;

    State() {
        std::ifstream file(getenv("KOPT_READ_ONLY"));
        for (std::pair<std::string, size_t> each; file >> each.first >> each.second;) read_only.insert(each);
    }
};

State& state() {
    static State* one = new State;
    return *one;
}

std::pair<const uintptr_t, Block>* block_at(const void* pointer) {
    std::lock_guard guard(state().lock);
    auto after = state().blocks.upper_bound((uintptr_t)pointer);
    if (after == state().blocks.begin()) return nullptr;
    --after;
    return (uintptr_t)pointer < after->first + after->second.size ? &*after : nullptr;
}

cudaError_t allocate(void** pointer, size_t size, bool is_hosts) {
    if (size > card().totalGlobalMem) return cudaErrorMemoryAllocation;
    // Shared pages do not count towards the process's limit until the host can fill them unseen.
    int sharing = is_hosts ? MAP_PRIVATE : MAP_SHARED;
    *pointer = mmap(nullptr, size + PAGE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
    std::lock_guard guard(state().lock);
    state().blocks[(uintptr_t)*pointer] = {size, is_hosts};
    return cudaSuccess;
}

size_t kept(const void* pointer, size_t size) {
    auto* block = block_at(pointer);
    if (!block || block->second.is_hosts) return size;
    size_t start = (uintptr_t)pointer - block->first;
    return std::min(size, KEPT_BYTES - std::min(start, KEPT_BYTES));
}

char* storage_of(const void* symbol) {
    std::lock_guard guard(state().lock);
    auto found = variables().find(symbol);
    if (found == variables().end()) return nullptr;
    RegisteredVariable& variable = found->second;
    if (!variable.storage) allocate(&variable.storage, variable.size, true);
    static auto* initialized = new std::set<const void*>;
    if (initialized->insert(symbol).second) {
        if (FILE* file = fopen((getenv("KOPT_INITIAL_VALUES") + ("/" + variable.symbol)).c_str(), "re")) {
            fread(variable.storage, 1, variable.size, file), fclose(file);
        }
    }
    return (char*)variable.storage;
}

std::vector<Block*> outputs_of(const KernelLaunch& launch) {
    std::vector<Block*> outputs;
    auto add = [&](const void* pointer) {
        if (auto* block = block_at(pointer)) outputs.push_back(&block->second);
    };
    for (size_t index = 0; index < launch.kernel.parameters.size(); ++index) {
        if (state().read_only.count({launch.kernel.symbol, index})) continue;
        for (size_t offset = 0; offset + sizeof(void*) <= launch.kernel.parameters[index]; offset += sizeof(void*)) {
            void* pointer;
            add(*(void**)memcpy(&pointer, (char*)launch.arguments[index] + offset, sizeof pointer));
        }
    }
    for (auto& [host, variable] : variables()) {
        if (!variable.is_constant && variable.module == launch.kernel.module) add(storage_of(host));
    }
    return outputs;
}

// What the host put there is a true input, and stays a likely one after a kernel's update. But a block that it only
// cleared was there for that kernel to fill, unless it is a counter that the launch in hand adds to as well.
bool has_contents(const std::pair<const uintptr_t, Block>& found) {
    auto [bytes, block] = std::pair((const char*)found.first, found.second);
    if (!block.is_stale || (block.is_output && block.size <= COUNTER_BYTES)) return true;
    return memcmp(bytes, bytes + 1, kept(bytes, block.size) - 1);
}

void note_first_launch(const RegisteredKernel& kernel) {
    Cubin module = {{kernel.symbol}};
    for (auto& [host, variable] : variables()) {
        if (variable.module == kernel.module) module.variables.push_back(variable.symbol);
    }
    state().recorder.loaded(module);
    // What is left of the run is mostly its repeats, and its check of results that no kernel made.
    if (state().launched.size() == size_setting("KOPT_KERNELS")) alarm(SECONDS_AFTER_LAST_KERNEL);
}

CUresult found(bool is_found) { return is_found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

}  // namespace

cudaError_t on_launch(const KernelLaunch& launch) {
    const cudaLaunchConfig_t& config = launch.config;
    dim3 grid = config.gridDim, block = config.blockDim;
    size_t threads = (size_t)block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || !threads || threads > launch.kernel.attributes.maxThreadsPerBlock) {
        return cudaErrorInvalidConfiguration;
    }
    std::lock_guard guard(state().lock);
    if (state().launched.insert(launch.kernel.symbol).second) note_first_launch(launch.kernel);
    CUlaunchConfig described = {grid.x, grid.y, grid.z, block.x, block.y, block.z, (unsigned)config.dynamicSmemBytes};
    described.attrs = (CUlaunchAttribute*)config.attrs, described.numAttrs = config.numAttrs;
    Launch recorded = configured_launch(described, (CUfunction)(state().current = &launch.kernel), launch.arguments, nullptr);
    recorded.symbol = launch.kernel.symbol.c_str(), recorded.id = ++state().launches;
    std::vector<Block*> outputs = outputs_of(launch);
    for (Block* output : outputs) output->is_output = true;
    state().recorder.launching(recorded);
    for (Block* output : outputs) output->is_output = false, output->is_stale = true;
    return cudaSuccess;
}

}  // namespace kopt

using namespace kopt;

extern "C" {

void kopt_mark_stale() {
    std::lock_guard guard(state().lock);
    for (auto& [address, block] : state().blocks) block.is_stale = true;
}

// The sandbox lets it write no file, which many programs cannot bear. C++ streams come here too.
FILE* fopen(const char* path, const char* mode) {
    static auto* real = (decltype(&fopen))dlsym(RTLD_NEXT, "fopen");
    FILE* file = real(path, mode);
    return !file && *mode != 'r' && (errno == EACCES || errno == EROFS) ? real("/dev/null", mode) : file;
}

FILE* fopen64(const char* path, const char* mode) { return fopen(path, mode); }

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, false); }
cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) { return allocate(pointer, size, false); }
cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned) { return allocate(pointer, size, true); }
cudaError_t cudaMallocHost(void** pointer, size_t size) { return allocate(pointer, size, true); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, true); }
cudaError_t cudaHostGetDevicePointer(void** pointer, void* host, unsigned) { return *pointer = host, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = card().totalGlobalMem, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) { return error ? "the call failed in kopt's dry run" : "no error"; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t, cudaEvent_t) { return *time = 1, cudaSuccess; }

cudaError_t cudaMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
    return allocate(pointer, (*pitch = (width + PITCH - 1) / PITCH * PITCH) * height, false);
}

cudaError_t cudaMalloc3D(cudaPitchedPtr* pitched, cudaExtent extent) {
    pitched->xsize = extent.width, pitched->ysize = extent.height;
    return cudaMallocPitch(&pitched->ptr, &pitched->pitch, extent.width, extent.height * extent.depth);
}

cudaError_t cudaFree(void* pointer) {
    std::lock_guard guard(state().lock);
    auto block = state().blocks.extract((uintptr_t)pointer);
    if (block) munmap(pointer, block.mapped().size + PAGE);
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
    auto *target = block_at(to), *source = block_at(from);
    memmove(to, from, std::min(kept(to, size), kept(from, size)));
    if (target) target->second.is_stale = source && source->second.is_stale;
    return cudaSuccess;
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                         cudaMemcpyKind kind) {
    for (size_t row = 0; row < height; ++row) cudaMemcpy((char*)to + row * to_pitch, (char*)from + row * from_pitch, width, kind);
    return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t size) {
    memset(pointer, value, kept(pointer, size));
    if (auto* block = block_at(pointer)) block->second.is_stale = false;
    return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* symbol) {
    return (*pointer = storage_of(symbol)) ? cudaSuccess : cudaErrorInvalidSymbol;
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t size, size_t offset, cudaMemcpyKind kind) {
    char* storage = storage_of(symbol);
    return storage ? cudaMemcpy(storage + offset, from, size, kind) : cudaErrorInvalidSymbol;
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
    char* storage = storage_of(symbol);
    return storage ? cudaMemcpy(to, storage + offset, size, kind) : cudaErrorInvalidSymbol;
}

#include "program_textures.h"

// Each takes the same arguments as the call that waits, and then a stream.
#define SAME_AS(name, waiting) __asm__(".globl " #name "\n.type " #name ", @function\n.set " #name ", " #waiting);
SAME_AS(cudaMemcpyAsync, cudaMemcpy)
SAME_AS(cudaMemcpy2DAsync, cudaMemcpy2D)
SAME_AS(cudaMemcpy2DToArrayAsync, cudaMemcpy2DToArray)
SAME_AS(cudaMemcpy3DAsync, cudaMemcpy3D)
SAME_AS(cudaMemsetAsync, cudaMemset)
SAME_AS(cudaMemcpyToSymbolAsync, cudaMemcpyToSymbol)
SAME_AS(cudaMemcpyFromSymbolAsync, cudaMemcpyFromSymbol)

// What the recorder asks of the driver.
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return *status = {}, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuFuncGetModule(CUmodule* module, CUfunction) { return *module = (CUmodule)state().current->module, CUDA_SUCCESS; }

CUresult cuFuncGetParamInfo(CUfunction, size_t index, size_t* offset, size_t* size) {
    const std::vector<size_t>& sizes = state().current->parameters;
    if (index < sizes.size()) *offset = 0, *size = sizes[index];
    return found(index < sizes.size());
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    auto* block = block_at((void*)address);
    if (block) *base = block->first, *size = block->second.size;
    return found(block);
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
    for (auto& [host, variable] : variables()) {
        if (variable.module != (void**)module || variable.symbol != name) continue;
        return *address = (CUdeviceptr)storage_of(host), *size = variable.size, CUDA_SUCCESS;
    }
    return found(false);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream) {
    auto* block = block_at((void*)from);
    bool is_known = (!block || has_contents(*block)) && kept((void*)from, size) == size;
    if (is_known) memcpy((void*)to, (void*)from, size);
    return found(is_known);
}

}  // extern "C"
