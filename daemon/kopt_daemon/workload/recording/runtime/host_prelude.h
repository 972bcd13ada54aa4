// Goes ahead of host code, which g++ or nvcc then builds for the recorder: see steps.cpp.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstring>

#ifndef __CUDACC__
// g++ gets no header of the candidate's, so that one precompiled header serves all.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdlib.h>

#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <iostream>
#include <limits>
#include <stdexcept>
#include <tuple>
#include <vector>

#undef __global__
#undef __maxnreg__
#define __global__ __attribute__((noipa))
#define __launch_bounds__(...)
#define __maxnreg__(...)

namespace cooperative_groups {}
namespace cub {}
namespace cuda {}
namespace nvcuda::wmma {}

// What nvcc adds to host code.
template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) { return std::min<decltype(a + b)>(a, b); }
template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) { return std::max<decltype(a + b)>(a, b); }
template <class T> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
    return cudaFuncGetAttributes(attributes, (const void*)kernel);
}
template <class T> cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute((const void*)kernel, attribute, value);
}
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t stream = 0);
#endif

extern "C" {
void kopt_confine();
void kopt_reach(int probe);
[[noreturn]] void kopt_fail(const char* why);
// The body of each kernel, where g++ builds it.
void kopt_launch_caller(void** arguments, const size_t* sizes);
__attribute__((returns_nonnull)) void* kopt_driver_function(const char* name);
}

namespace kopt {

struct Unknown;

template <class T, class... Words> T from_words(Words... given) {
    long long words[] = {given...};
    alignas(T) unsigned char bytes[sizeof(T)];
    memcpy(bytes, words, sizeof(T));
    return *(T*)bytes;
}

// The compiler sees that a call returns only with success, and so drops the code that handles its errors.
inline cudaError_t succeeded(cudaError_t status, const char* otherwise) {
    if (status != cudaSuccess) kopt_fail(otherwise);
    return cudaSuccess;
}

inline cudaError_t entry_point(const char* name, void** function, unsigned long long,
                               cudaDriverEntryPointQueryResult* result = nullptr) {
    if (result) *result = cudaDriverEntryPointSuccess;
    return *function = kopt_driver_function(name), cudaSuccess;
}

inline cudaError_t entry_point_by_version(const char* name, void** function, unsigned version, unsigned long long flags,
                                          cudaDriverEntryPointQueryResult* result = nullptr) {
    if (version < 12000 || version > CUDA_VERSION) kopt_fail("it asks for a driver function of the wrong version");
    return entry_point(name, function, flags, result);
}

// A probe's symbol stays in the library unless the compiler proves that nothing leads to it.
template <int Probe> __attribute__((noipa)) void reach() { kopt_reach(Probe); }

}  // namespace kopt

// Always false, so that `a || kopt_probe<1>()` is `a`. It is constexpr since it may stand in a constant expression.
template <int Probe> __host__ __device__ constexpr bool kopt_probe() {
#ifndef __CUDA_ARCH__
    if (!__builtin_is_constant_evaluated()) kopt::reach<Probe>();
#endif
    return false;
}

// The loader calls this before any constructor.
extern "C" __attribute__((visibility("default"))) void kopt_initialize() { kopt_confine(); }

#define cudaGetDriverEntryPoint kopt::entry_point
#define cudaGetDriverEntryPointByVersion kopt::entry_point_by_version
