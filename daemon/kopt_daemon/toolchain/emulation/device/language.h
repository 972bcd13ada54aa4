// CUDA's keywords and built-in variables.
#pragma once

#define __CUDA_ARCH__ 900
#define CUDART_VERSION 13000
#define CUDA_VERSION 13000

#define __host__
#define __device__
#define __global__
#define __managed__
#define __constant__
#define __grid_constant__
#define __restrict__
#define __restrict
#define __forceinline__ inline
#define __inline_hint__
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __builtin_assume(condition) ((void)0)
#define __assume(condition) ((void)0)
// `thread_local` combines with `static` and `extern` just as `__shared__` does, and the linker gathers it in one place.
#define __shared__ __attribute__((used, aligned(kopt::kSharedSpacing))) thread_local

extern const uint3 threadIdx __asm__("kopt_place") KOPT_HIDDEN;
extern const uint3 blockIdx __asm__("kopt_block_index") KOPT_HIDDEN;
// Not dim3: a type with a constructor never counts as constant, and each use would be checked.
extern const uint3 blockDim __asm__("kopt_block_size") KOPT_HIDDEN;
extern const uint3 gridDim __asm__("kopt_grid_size") KOPT_HIDDEN;
constexpr int warpSize = 32;

namespace kopt {

#ifdef KOPT_CHECKED
constexpr bool kChecked = true;
#else
constexpr bool kChecked = false;
#endif

// Never defined: a program that can reach these fails to link, and one that only carries them runs.
void inline_ptx();
void* device_heap(size_t);

template <class To, class From>
KOPT_INLINE To bits_as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return __builtin_bit_cast(To, value);
}

template <class T>
using Exactly = typename std::enable_if<true, T>::type;

template <class... T>
using IfNumbers = std::enable_if_t<((std::is_arithmetic_v<T> || std::is_enum_v<T>) && ...), int>;

extern const unsigned place[4] __asm__("kopt_rank_place") KOPT_HIDDEN;
KOPT_INLINE unsigned thread_rank() { return place[3]; }
KOPT_INLINE unsigned lane() { return thread_rank() % warpSize; }

template <class... Arguments>
KOPT_INLINE int discard_output(const char*, Arguments...) { return sizeof...(Arguments); }

}  // namespace kopt

using kopt::device_heap, kopt::discard_output;
namespace std {
using kopt::device_heap, kopt::discard_output;
}
namespace cuda::std {
using namespace ::std;
}

// Enough for a kernel to run beside others that use these.
namespace nvcuda::wmma {}
using cudaTextureObject_t = unsigned long long;
using cudaSurfaceObject_t = unsigned long long;

#define KOPT_UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
#define KOPT_INLINE_PTX(...) kopt::inline_ptx()
#define KOPT_EMPTY_ASM(...) ((void)0)
#define printf discard_output
#define malloc(size) device_heap(size)
#define __trap kopt::trap
#define __brkpt kopt::trap
#define __assert_fail(...) kopt::trap()

#ifdef KOPT_CHECKED
extern "C" void* memcpy(void*, const void*, size_t) noexcept __asm__("__tsan_memcpy");
extern "C" void* memset(void*, int, size_t) noexcept __asm__("__tsan_memset");
#endif
