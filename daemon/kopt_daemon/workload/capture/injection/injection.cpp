// The CUDA driver loads this into the user's program through CUDA_INJECTION64_PATH. It never ends that program:
// whatever fails is written to the journal, or left out of it.
#include <cupti.h>

#include <atomic>
#include <string_view>

#include "graphs.h"
#include "recorder.h"
#include "timeline.h"

namespace kopt {
namespace {

constexpr size_t ACTIVITY_BUFFER_BYTES = 256 << 10;
constexpr size_t MOST_DIGESTS = 1 << 14;
constexpr uint32_t FLUSH_PERIOD_MS = 500;

// Never freed: CUPTI may still call back while static objects are being destroyed.
Journal* journal;
Recorder* recorder;
Graphs* graphs;
Timeline* timeline;
pid_t process;

template <class Call> Launch plain_launch(const void* parameters, const char* needs) {
    auto call = (const Call*)parameters;
    return {call->f, {call->gridDimX, call->gridDimY, call->gridDimZ}, {call->blockDimX, call->blockDimY, call->blockDimZ},
            call->sharedMemBytes, call->hStream, call->kernelParams, nullptr, needs};
}

// Each call's `_ptsz` twin takes the same parameters.
Launch launch_of(CUpti_CallbackId call, const void* parameters) {
    switch (call) {
        case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx:
        case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz: {
            auto extended = (const cuLaunchKernelEx_params*)parameters;
            return configured_launch(*extended->config, extended->f, extended->kernelParams, extended->extra);
        }
        case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel:
        case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz:
            return plain_launch<cuLaunchCooperativeKernel_params>(parameters, "cooperative");
        default:
            Launch launch = plain_launch<cuLaunchKernel_params>(parameters, "");
            launch.extra = ((const cuLaunchKernel_params*)parameters)->extra;
            return launch;
    }
}

// Notes a digest of each distinct module and geometry, which shows whether two builds ran the same code.
void note_code(std::string_view bytes) {
    static auto lock = new std::mutex;
    static auto seen = new std::set<size_t>;
    std::lock_guard guard(*lock);
    size_t digest = std::hash<std::string_view>()(bytes);
    if (seen->size() < MOST_DIGESTS && seen->insert(digest).second) journal->write("code", Json().number("digest", digest));
}

// A `_ptsz` call means the thread's own stream by the default one.
void note_launch(Launch launch, const CUpti_CallbackData& data, bool has_run = false) {
    if (!launch.stream && strstr(data.functionName, "_ptsz")) launch.stream = CU_STREAM_PER_THREAD;
    launch.id = data.correlationId;
    note_code(launch.symbol + Recorder::likeness(launch, {}));
    recorder->launching(launch, has_run);
}

void on_launch(CUpti_CallbackId call, const CUpti_CallbackData& data) {
    if (data.callbackSite != CUPTI_API_ENTER) return;
    Launch launch = launch_of(call, data.functionParams);
    launch.symbol = data.symbolName ? data.symbolName : name_of(launch.handle);
    if (launch.symbol) note_launch(launch, data);
}

// Nothing can be read between two nodes without changing the program's graph. So the first nodes are recorded before
// it runs, and the others afterwards, when what the earlier ones give them is there.
void on_graph_launch(CUpti_CallbackId, const CUpti_CallbackData& data) {
    auto call = (const cuGraphLaunch_params*)data.functionParams;
    bool has_run = data.callbackSite == CUPTI_API_EXIT;
    Graphs::Nodes nodes = graphs->nodes_of(call->hGraph);
    for (const KernelNode& node : *nodes) {
        if (node.is_first == has_run) continue;
        CUlaunchConfig config = node.config;
        config.hStream = call->hStream;
        config.attrs = const_cast<CUlaunchAttribute*>(node.attributes.data()), config.numAttrs = node.attributes.size();
        std::vector<void*> arguments;
        for (const std::string& bytes : node.arguments) arguments.push_back(const_cast<char*>(bytes.data()));
        Launch launch = configured_launch(config, node.handle, arguments.data(), nullptr);
        launch.symbol = node.symbol.c_str();
        note_launch(launch, data, has_run);
    }
}

// Calls `Act` with the call's parameters, once it has succeeded.
template <class Parameters, void (*Act)(const Parameters&)> void after(CUpti_CallbackId, const CUpti_CallbackData& data) {
    if (data.callbackSite == CUPTI_API_EXIT && *(const CUresult*)data.functionReturnValue == CUDA_SUCCESS) {
        Act(*(const Parameters*)data.functionParams);
    }
}

// The parameters of every form of this call start alike.
void instantiated(const cuGraphInstantiateWithFlags_params& call) { graphs->instantiated(*call.phGraphExec, call.hGraph); }
void updated(const cuGraphExecUpdate_v2_params& call) { graphs->instantiated(call.hGraphExec, call.hGraph); }
void graph_destroyed(const cuGraphExecDestroy_params& call) { graphs->destroyed(call.hGraphExec); }
void surface_created(const cuSurfObjectCreate_params& call) { recorder->textures.created(*call.pSurfObject, *call.pResDesc, nullptr); }
void surface_destroyed(const cuSurfObjectDestroy_params& call) { recorder->textures.destroyed(call.surfObject, true); }
void texture_destroyed(const cuTexObjectDestroy_params& call) { recorder->textures.destroyed(call.texObject, false); }
void array_destroyed(const cuArrayDestroy_params& call) { recorder->textures.freed(call.hArray); }

void texture_created(const cuTexObjectCreate_params& call) {
    if (!call.pResViewDesc) recorder->textures.created(*call.pTexObject, *call.pResDesc, call.pTexDesc);
}

#define CALL(name) CUPTI_DRIVER_TRACE_CBID_##name
constexpr auto on_instantiation = after<cuGraphInstantiateWithFlags_params, instantiated>;
constexpr std::pair<CUpti_CallbackId, void (*)(CUpti_CallbackId, const CUpti_CallbackData&)> HANDLERS[] = {
    {CALL(cuLaunchKernel), on_launch},
    {CALL(cuLaunchKernel_ptsz), on_launch},
    {CALL(cuLaunchKernelEx), on_launch},
    {CALL(cuLaunchKernelEx_ptsz), on_launch},
    {CALL(cuLaunchCooperativeKernel), on_launch},
    {CALL(cuLaunchCooperativeKernel_ptsz), on_launch},
    {CALL(cuGraphLaunch), on_graph_launch},
    {CALL(cuGraphLaunch_ptsz), on_graph_launch},
    {CALL(cuGraphInstantiate_v2), on_instantiation},
    {CALL(cuGraphInstantiateWithFlags), on_instantiation},
    {CALL(cuGraphInstantiateWithParams), on_instantiation},
    {CALL(cuGraphInstantiateWithParams_ptsz), on_instantiation},
    {CALL(cuGraphExecUpdate_v2), after<cuGraphExecUpdate_v2_params, updated>},
    {CALL(cuGraphExecDestroy), after<cuGraphExecDestroy_params, graph_destroyed>},
    {CALL(cuTexObjectCreate), after<cuTexObjectCreate_params, texture_created>},
    {CALL(cuTexObjectDestroy), after<cuTexObjectDestroy_params, texture_destroyed>},
    {CALL(cuSurfObjectCreate), after<cuSurfObjectCreate_params, surface_created>},
    {CALL(cuSurfObjectDestroy), after<cuSurfObjectDestroy_params, surface_destroyed>},
    {CALL(cuArrayDestroy), after<cuArrayDestroy_params, array_destroyed>},
};

void CUPTIAPI on_event(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) try {
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
        for (auto [call, handle] : HANDLERS) {
            if (call == id) handle(id, *(const CUpti_CallbackData*)data);
        }
    } else if (id == CUPTI_CBID_RESOURCE_MODULE_LOADED) {
        auto module = (const CUpti_ModuleResourceData*)((const CUpti_ResourceData*)data)->resourceDescriptor;
        note_code({module->pCubin, module->cubinSize});
        recorder->loaded(read_cubin(module->pCubin, module->cubinSize));
    }
} catch (const std::exception& error) {
    journal->write("error", Json().text("message", error.what()));
}

void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = (uint8_t*)malloc(ACTIVITY_BUFFER_BYTES);
    *size = *buffer ? ACTIVITY_BUFFER_BYTES : 0;
    *most_records = 0;
}

// The kinds are those of `OutsideKind` in core/program.py.
void note_transfer(const CUpti_Activity* record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        auto set = (const CUpti_ActivityMemset4*)record;
        timeline->transfer("memsets", set->start, set->end, set->bytes);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
        auto copy = (const CUpti_ActivityMemcpyPtoP4*)record;
        timeline->transfer("device copies", copy->start, copy->end, copy->bytes);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        auto copy = (const CUpti_ActivityMemcpy6*)record;
        int way = copy->copyKind;
        if (way == CUPTI_ACTIVITY_MEMCPY_KIND_HTOH) return;
        bool is_up = way == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD || way == CUPTI_ACTIVITY_MEMCPY_KIND_HTOA;
        bool is_down = way == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH || way == CUPTI_ACTIVITY_MEMCPY_KIND_ATOH;
        const char* kind = is_up ? "copies to the GPU" : is_down ? "copies to the host" : "device copies";
        timeline->transfer(kind, copy->start, copy->end, copy->bytes);
    }
}

void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
    struct Total {
        size_t launches, nanoseconds, in_graphs;
    };
    std::unordered_map<std::string, Total> totals;
    for (CUpti_Activity* next = nullptr; cuptiActivityGetNextRecord(buffer, filled, &next) == CUPTI_SUCCESS;) {
        auto kernel = (const CUpti_ActivityKernel10*)next;
        note_transfer(next);
        if (next->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || !kernel->name) continue;
        timeline->kernel(kernel->name, kernel->start, kernel->end);
        size_t nanoseconds = kernel->start && kernel->end > kernel->start ? kernel->end - kernel->start : 0;
        Total& total = totals[kernel->name];
        total = {total.launches + 1, total.nanoseconds + nanoseconds, total.in_graphs + (kernel->graphId != 0)};
        size_t blocks = (size_t)kernel->gridX * kernel->gridY * kernel->gridZ;
        recorder->durations.add(kernel->correlationId, kernel->name, blocks, nanoseconds);
    }
    recorder->durations.write(*journal);
    for (auto& [symbol, total] : totals) {
        Json event = Json().text("symbol", symbol).number("launches", total.launches);
        journal->write("time", event.number("nanoseconds", total.nanoseconds).number("in_graphs", total.in_graphs));
    }
    free(buffer);
}

void finish() {
    if (getpid() != process) return;  // A forked child has no CUPTI threads to wait for.
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    recorder->finish();
    timeline->finish(*journal);
}

bool succeeds(CUptiResult result) {
    const char* message = "an unknown error";
    if (result == CUPTI_SUCCESS) return true;
    cuptiGetResultString(result, &message);
    journal->write("error", Json().text("message", message));
    return false;
}

void start(const std::string& folder) {
    journal = new Journal(folder);
    if (!journal->is_open()) return;
    recorder = new Recorder(*journal, limits_from_environment());
    graphs = new Graphs;
    timeline = new Timeline;
    process = getpid();
    CUpti_SubscriberHandle subscriber;
    if (!succeeds(cuptiSubscribe(&subscriber, on_event, nullptr))) return;
    for (auto [call, handle] : HANDLERS) succeeds(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, call));
    succeeds(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED));
    if (succeeds(cuptiActivityRegisterCallbacks(lend_buffer, take_buffer))) {
        succeeds(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
        for (auto kind : {CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_MEMSET}) {
            succeeds(cuptiActivityEnable(kind));
        }
        cuptiActivityFlushPeriod(FLUSH_PERIOD_MS);
    }
    atexit(finish);
}

}  // namespace
}  // namespace kopt

extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
    static std::atomic_flag started = ATOMIC_FLAG_INIT;
    std::string folder = kopt::setting("KOPT_CAPTURE_FOLDER");
    if (!folder.empty() && !started.test_and_set()) kopt::start(folder);
    return 1;
}
