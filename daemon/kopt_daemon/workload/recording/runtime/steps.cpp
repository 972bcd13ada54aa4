// The recorder of a launcher's host code: `steps LIBRARY [OFFSET SYMBOL]...`, where each pair names a kernel.
// It reads calls from stdin, and writes what each one did to stdout. host_process.py and steps.py read those words.
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <unistd.h>

#include <cfenv>
#include <csetjmp>
#include <cstring>
#include <set>

#include "runtime.h"
#include "steps_sandbox.h"
#include "steps_tensor_maps.h"

using namespace kopt;

extern "C" {
void __cudaRegisterFunction(void**, const char*, char*, const char*, ...);
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*);
}

namespace {

using Words = std::vector<uint64_t>;

enum Call { LAUNCH = 1, ALLOCATE, FREE, SET, COPY, FAIL };
enum Mode { FIRST, LATER, ORIGINAL };
constexpr uint64_t MOST_BLOCKS = 300'000, MOST_CALLS = 256, MOST_CONSTANTS = 256;
constexpr uint64_t SPACING = 1ull << 44, STREAM = 0x6B5CF * SPACING, FIRST_WORKSPACE = 0x6B7D0 * SPACING;

struct Trace {
    Words calls;
    std::set<uint64_t> probes, decisions;
    std::set<double> constants;
    uint64_t blocks = 0, call_count = 0, allocations = 0, operands = 0;
};

// Never destroyed, and set before any of the candidate's code runs.
Trace& trace = *new Trace;
bool is_original;
RegisteredKernel* measured;  // The kernel that is called only for the sizes of its parameters.

template <class... Values> cudaError_t record(Values... values) {
    if (++trace.call_count > MOST_CALLS) fail("it makes too many calls of the runtime: over a hundred launches");
    (trace.calls.push_back((uint64_t)values), ...);
    return cudaSuccess;
}

void record_bytes(const void* data, size_t size) {
    trace.calls.push_back(size);
    size_t start = trace.calls.size();
    trace.calls.resize(start + (size + 7) / 8);
    memcpy(trace.calls.data() + start, data, size);
}

// Both orders count: the compiler turns `a <= n && n < b` into one unsigned comparison, which hides `a`.
template <class T> void compared(void* site, T a, T b) {
    unsigned outcome = (a < b) + 2 * (a == b);
    if constexpr (std::is_integral_v<T>) outcome += 4 * (std::make_signed_t<T>(a) < std::make_signed_t<T>(b));
    trace.operands = (trace.operands * 31 + std::hash<T>()(a)) * 31 + std::hash<T>()(b);
    trace.decisions.insert((uint64_t)site << 3 | outcome);
}

void note_constant(double value) {
    if (value == value && trace.constants.size() < MOST_CONSTANTS) trace.constants.insert(value);
}

// The candidate's variables, and the attributes that it has set on its kernels.
struct State {
    Words variables;
    std::vector<cudaFuncAttributes> attributes;

    static inline uint64_t *start, *end;

    static State saved() {
        State state = {Words(start, end)};
        for (auto& [_, kernel] : kernels()) state.attributes.push_back(kernel.attributes);
        return state;
    }

    void restore() const {
        std::copy(variables.begin(), variables.end(), start);
        auto next = attributes.begin();
        for (auto& [_, kernel] : kernels()) kernel.attributes = *next++;
    }

    bool is_current() const { return std::equal(start, end, variables.begin()); }
};

int find_variables(dl_phdr_info* library, size_t, void* base) {
    for (auto each = library->dlpi_phdr; each < library->dlpi_phdr + library->dlpi_phnum; ++each) {
        if ((void*)library->dlpi_addr != base || each->p_type != PT_LOAD || !(each->p_flags & PF_W)) continue;
        State::start = (uint64_t*)((library->dlpi_addr + each->p_vaddr) & ~7ull);
        State::end = (uint64_t*)((library->dlpi_addr + each->p_vaddr + each->p_memsz + 7) & ~7ull);
    }
    return 0;
}

// What an earlier call left on the stack would show in a struct's padding, and in a variable that is never set.
__attribute__((noinline)) void poison_stack() {
    char below[1 << 15];
    memset(below, 0xFE, sizeof below);
    asm volatile("" ::"r"(below) : "memory");
}

using Entry = void (*)(const uint64_t* words, cudaStream_t stream);

jmp_buf after_call;

// What an original has compared by then shows which inputs it accepts, so its trace is still sent.
[[noreturn]] void end_call(const std::string& why) {
    if (!is_original) fail(why);
    trace.calls = {FAIL, 0};
    record_bytes(why.data(), why.size());
    _longjmp(after_call, 1);
}

// Returns whether it rounded a float.
bool run(Entry entry, const Words& request) {
    trace = {};
    poison_stack();
    std::feclearexcept(FE_INEXACT);
    if (_setjmp(after_call)) return false;
    std::string thrown;
    try {
        entry(request.data() + 2, (cudaStream_t)request[1]);
    } catch (const std::exception& error) {
        thrown = std::string("it throws: ") + error.what();
    } catch (...) {
        thrown = "it throws";
    }
    if (!thrown.empty()) end_call(thrown);
    return std::fetestexcept(FE_INEXACT);
}

bool receive(void* data, size_t size) {
    for (ssize_t got; size; size -= got, data = (char*)data + got) {
        if ((got = read(STDIN_FILENO, data, size)) <= 0) return false;
    }
    return true;
}

// A variable may be set once, and not to an address: other threads of the program share it.
void check_variables(const State& initial, const State& before, uint64_t heap) {
    for (size_t index = 0; index < initial.variables.size(); ++index) {
        uint64_t first = initial.variables[index], last = before.variables[index], word = State::start[index];
        bool is_address = (heap <= word && word < (uint64_t)sbrk(0)) || word - STREAM < 2 * (FIRST_WORKSPACE - STREAM);
        if (word != last && is_address) fail("it keeps state between calls: a pointer, in a static variable");
        for (uint64_t byte = 0xFF; byte; byte <<= 8) {
            if ((word ^ last) & byte && (last ^ first) & byte) fail("it keeps state between calls that changes with them");
        }
    }
}

// A request holds the mode (see host_process.py), the stream, and the entry's words.
void serve(Entry entry, uint64_t heap) {
    const State initial = State::saved();
    State used = initial;
    for (uint64_t count; receive(&count, sizeof count);) {
        Words request(count);
        receive(request.data(), count * sizeof count);
        is_original = request[0] == ORIGINAL;
        const State& before = request[0] == LATER ? used : initial;
        before.restore();
        uint64_t rounds = run(entry, request), decisions = 0, writes = !before.is_current();
        if (writes && !is_original) check_variables(initial, before, heap);
        if (request[0] == LATER) used = State::saved();
        for (uint64_t each : trace.decisions) {
            each = (each - ((uint64_t)entry << 3)) * 0x9E3779B97F4A7C15;
            decisions += (each ^ each >> 29) * 0xD1B54A32D192ED03;
        }
        Words reply = {writes, rounds, decisions, trace.operands, trace.probes.size(), trace.constants.size()};
        reply.insert(reply.end(), trace.probes.begin(), trace.probes.end());
        for (double constant : trace.constants) memcpy(&reply.emplace_back(), &constant, sizeof constant);
        reply.insert(reply.end(), trace.calls.begin(), trace.calls.end());
        send(RECORDED, reply.data(), reply.size() * sizeof count);
    }
}

}  // namespace

cudaError_t kopt::on_launch(const KernelLaunch& launch) {
    const cudaLaunchConfig_t& config = launch.config;
    const cudaFuncAttributes& set = launch.kernel.attributes;
    dim3 grid = config.gridDim, block = config.blockDim, cluster(0, 0, 0);
    bool is_cooperative = false, overlaps = false;
    for (auto each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
        auto& value = each->val;
        switch (each->id) {
            case cudaLaunchAttributeIgnore: break;
            case cudaLaunchAttributeCooperative: is_cooperative = value.cooperative; break;
            case cudaLaunchAttributeProgrammaticStreamSerialization:
                overlaps = value.programmaticStreamSerializationAllowed;
                break;
            case cudaLaunchAttributeClusterDimension:
                if (card().major < 9) fail("it launches clusters on a GPU that has none");
                cluster = dim3(value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
                if (!cluster.x) fail("it launches empty clusters");
                break;
            default:
                if (is_original) break;  // The others affect only when and how fast it runs.
                if (each->id == cudaLaunchAttributeAccessPolicyWindow) fail("it pins memory in L2, which slows the code around it");
                fail("it sets a launch attribute other than the cluster's size and `cooperative`");
        }
    }
    if (cluster.x * cluster.y * cluster.z > 8 && !set.nonPortableClusterSizeAllowed) {
        fail("its clusters have over 8 blocks, without cudaFuncAttributeNonPortableClusterSizeAllowed");
    }
    bool is_unset = is_original && set.maxDynamicSharedSizeBytes == card().sharedMemPerBlock - set.sharedSizeBytes;
    record(LAUNCH, config.stream, grid.x, grid.y, grid.z, block.x, block.y, block.z, cluster.x, cluster.y, cluster.z,
           config.dynamicSmemBytes, is_cooperative, overlaps, is_unset ? 0 : set.maxDynamicSharedSizeBytes,
           launch.kernel.parameters.size());
    record_bytes(launch.kernel.symbol.data(), launch.kernel.symbol.size());
    void** argument = launch.arguments;
    for (size_t size : launch.kernel.parameters) record_bytes(*argument++, size);
    return cudaSuccess;
}

extern "C" {

void kopt_fail(const char* why) { end_call(why); }
int atexit(void (*)()) { return 0; }  // It is in no shared library, and this process runs no handlers.
void kopt_reach(int probe) { trace.probes.insert(probe); }

void kopt_begin() { trace.calls.clear(); }

void kopt_launch_caller(void** arguments, const size_t* sizes) {
    if (measured) {
        for (measured->parameters.clear(); *sizes; ++sizes) measured->parameters.push_back(*sizes);
        return;
    }
    auto after = kernels().upper_bound(__builtin_return_address(0));
    cudaLaunchConfig_t config = {};
    __cudaPopCallConfiguration(&config.gridDim, &config.blockDim, &config.dynamicSmemBytes, &config.stream);
    on_launch({std::prev(after)->second, config, arguments});
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
    *pointer = (void*)(FIRST_WORKSPACE + trace.allocations++ * SPACING);
    return record(ALLOCATE, stream, *pointer, size);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) { return record(FREE, stream, pointer); }

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
    return record(SET, stream, pointer, value & 255, size);
}

cudaError_t cudaMemset(void* pointer, int value, size_t size) { return cudaMemsetAsync(pointer, value, size, 0); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind != cudaMemcpyDeviceToDevice && kind != cudaMemcpyDefault) fail("it copies to or from the host");
    return record(COPY, stream, to, from, size);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return index ? cudaErrorInvalidDevice : cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
const char* cudaGetErrorName(cudaError_t) { return "an error"; }

// What g++ calls under -fsanitize-coverage=trace-pc,trace-cmp.
void __sanitizer_cov_trace_pc() {
    if (++trace.blocks > MOST_BLOCKS) fail("a loop was still running after 300,000 steps");
}

#define KOPT_INTEGER_COMPARISON(bytes, T) \
    void __sanitizer_cov_trace_cmp##bytes(T a, T b) { compared(__builtin_return_address(0), a, b); } \
    void __sanitizer_cov_trace_const_cmp##bytes(T constant, T b) { \
        compared(__builtin_return_address(0), constant, b); \
        if (std::abs((int64_t)(std::make_signed_t<T>)constant >> 40) <= 1) note_constant((std::make_signed_t<T>)constant); \
    }
KOPT_INTEGER_COMPARISON(1, uint8_t)
KOPT_INTEGER_COMPARISON(2, uint16_t)
KOPT_INTEGER_COMPARISON(4, uint32_t)
KOPT_INTEGER_COMPARISON(8, uint64_t)

// It does not say which side is constant.
void __sanitizer_cov_trace_cmpf(float a, float b) { compared(__builtin_return_address(0), a, b), note_constant(a), note_constant(b); }
void __sanitizer_cov_trace_cmpd(double a, double b) { compared(__builtin_return_address(0), a, b), note_constant(a), note_constant(b); }

// `cases` holds their number, their bits and then their values.
void __sanitizer_cov_trace_switch(uint64_t value, uint64_t* cases) {
    for (uint64_t index = 0; index < cases[0]; ++index) {
        compared((char*)__builtin_return_address(0) + (index << 48), cases[2 + index], value);
        note_constant((int32_t)cases[2 + index]);
    }
}

}  // extern "C"

int main(int count, char** arguments) {
    prepare_process();
    uint64_t heap = (uint64_t)sbrk(0) - mallinfo().arena;
    card();
    void* library = dlopen(arguments[1], RTLD_NOW);
    link_map* loaded;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded)) fail(std::string("it cannot be loaded: ") + dlerror());
    dl_iterate_phdr(find_variables, (void*)loaded->l_addr);
    for (int index = 2; index < count; index += 2) {
        char* stub = (char*)loaded->l_addr + atoll(arguments[index]);
        __cudaRegisterFunction(nullptr, stub, nullptr, arguments[index + 1]);
        // It takes its parameters' addresses and reads none, so it needs no arguments.
        if (measured = kernel_at(stub); measured->parameters.empty()) ((void (*)())stub)();
    }
    measured = nullptr;
    serve((Entry)dlsym(library, "kopt_call"), heap);
    _exit(0);
}
