// What nvcc gives host code, and g++ does not.
#include <cuda_runtime.h>
#include <math.h>
#include <stdlib.h>

#include <type_traits>

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, CUstream_st* stream = 0);

#define KOPT_EXTREMES(Result, First, Second)                                              \
  inline Result min(First a, Second b) { return kopt_min<Result>(Result(a), Result(b)); } \
  inline Result max(First a, Second b) { return kopt_max<Result>(Result(a), Result(b)); }
#define KOPT_EXTREMES_OF_PAIR(Narrow, Wide) \
  KOPT_EXTREMES(Narrow, Narrow, Narrow)     \
  KOPT_EXTREMES(Wide, Wide, Wide)           \
  KOPT_EXTREMES(Wide, Narrow, Wide)         \
  KOPT_EXTREMES(Wide, Wide, Narrow)

// As in fmin and fmax, a NaN loses.
template <class T>
inline T kopt_min(T a, T b) { return a < b || b != b ? a : b; }
template <class T>
inline T kopt_max(T a, T b) { return a > b || b != b ? a : b; }

KOPT_EXTREMES_OF_PAIR(int, unsigned)
KOPT_EXTREMES_OF_PAIR(long, unsigned long)
KOPT_EXTREMES_OF_PAIR(long long, unsigned long long)
KOPT_EXTREMES_OF_PAIR(float, double)

inline float rsqrtf(float x) { return static_cast<float>(1.0 / sqrt(static_cast<double>(x))); }
