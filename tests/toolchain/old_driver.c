// Just enough of a driver of CUDA version VERSION: like a real one, it withholds what came with a later version.
#include <string.h>

int cuInit(unsigned flags) { return 0; }

int cuDriverGetVersion(int* version) {
    *version = VERSION;
    return 0;
}

int cuEventElapsedTime(float* milliseconds, char* start, char* end) {
    *milliseconds = end - start;
    return 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, void* status) {
    *function = 0;
    if (version > VERSION) return 1;
    if (!strcmp(name, "cuInit")) *function = cuInit;
    if (!strcmp(name, "cuDriverGetVersion")) *function = cuDriverGetVersion;
    if (!strcmp(name, "cuEventElapsedTime")) *function = cuEventElapsedTime;
    return 0;
}
