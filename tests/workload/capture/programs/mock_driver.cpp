// Plays the driver, CUPTI and a CUDA program at once, on host memory: `mock_driver CUBIN EXIT_STATUS`.
#include <cupti.h>
#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

static int pool[1024], table[4] = {5, 6, 7, 8};
static CUpti_CallbackFunc callback;
static CUpti_BuffersCallbackCompleteFunc take;
static std::vector<CUpti_ActivityKernel10> records;
static uint64_t now = 1000;
static const char* SCALE = "_Z5scalePKiPfi";

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    *base = (CUdeviceptr)pool, *size = sizeof pool;
    return address - *base < *size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuKernelGetParamInfo(CUkernel, size_t index, size_t* offset, size_t* size) {
    *offset = 8 * index, *size = index < 2 ? 8 : 4;
    return index < 3 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule, const char*) {
    return *address = (CUdeviceptr)table, *size = sizeof table, CUDA_SUCCESS;
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream) {
    return memcpy((void*)to, (void*)from, size), CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return *status = {}, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuFuncGetModule(CUmodule*, CUfunction) { return CUDA_SUCCESS; }

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc call, void*) { return callback = call, CUPTI_SUCCESS; }
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) { return {}; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind) { return {}; }
CUptiResult cuptiActivityFlushPeriod(uint32_t) { return {}; }
CUptiResult cuptiActivityFlushAll(uint32_t) { return take(nullptr, 0, nullptr, 0, 0), CUPTI_SUCCESS; }
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc, CUpti_BuffersCallbackCompleteFunc complete) {
    return take = complete, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityGetNextRecord(uint8_t*, size_t, CUpti_Activity** record) {
    auto next = *record ? (CUpti_ActivityKernel10*)*record + 1 : records.data();
    *record = (CUpti_Activity*)next;
    return next < records.data() + records.size() ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

template <class Record> static Record& transfer(CUpti_ActivityKind kind, uint64_t start, uint64_t end, uint64_t bytes) {
    static_assert(sizeof(Record) <= sizeof records[0]);
    auto& record = (Record&)records.emplace_back();
    record.kind = kind, record.start = start, record.end = end, record.bytes = bytes;
    return record;
}

// It takes `n` nanoseconds, after a gap of 10.
static void launch(const char* symbol, int n) {
    int *ids = pool + 16, *out = pool + 512;
    void* arguments[] = {&ids, &out, &n};
    cuLaunchKernel_params call{nullptr, (unsigned)n / 32, 1, 1, 32, 1, 1, 0, nullptr, arguments};
    CUpti_CallbackData data{CUPTI_API_ENTER, "cuLaunchKernel", &call, nullptr, symbol};
    CUpti_ActivityKernel10& record = records.emplace_back();
    record.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, record.name = symbol, record.start = now + 10, record.end = now += 10 + n;
    record.gridX = n / 32, record.gridY = record.gridZ = 1;
    record.correlationId = data.correlationId = records.size();
    callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &data);
}

int main(int, char** argv) {
    ((int (*)())dlsym(dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_LAZY), "InitializeInjection"))();
    std::ifstream file(argv[1], std::ios::binary);
    std::string cubin{std::istreambuf_iterator<char>(file), {}};
    CUpti_ModuleResourceData module{1, cubin.size(), cubin.data()};
    CUpti_ResourceData resource{nullptr, {}, &module};
    callback(nullptr, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED, &resource);
    for (int i = 0; i < 1024; ++i) pool[i] = i % 4;
    for (int n : {32, 256, 96, 96, 96, 96, 96}) launch(SCALE, n);
    launch("_ZN12_GLOBAL__N_14fillIN2at6native4ZeroEEEvPKiPfi", 2208);
    // These are reported late. The memset fills the gap before the second launch.
    transfer<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, 500, 900, 4096).copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    transfer<CUpti_ActivityMemset4>(CUPTI_ACTIVITY_KIND_MEMSET, 1040, 1060, 64);
    puts("the program's own output");
    return atoi(argv[2]);
}
