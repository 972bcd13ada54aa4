// NVRTC has the functions built in; this adds the constants and the names in std.
#pragma once
#include <kopt_std.h>

#define INFINITY (__builtin_bit_cast(float, 0x7f800000))
#define NAN (__builtin_bit_cast(float, 0x7fc00000))
#define HUGE_VALF INFINITY
#define HUGE_VAL (__builtin_bit_cast(double, 0x7ff0000000000000))
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// The standard computes integer and mixed arguments in double, where NVRTC's overloads alone are ambiguous.
#define KOPT_UNARY(name)                                                                    \
    template <class T, class = decltype(T() % T())>                                         \
    __device__ inline double name(T x) { return name(static_cast<double>(x)); }             \
    namespace std { using ::name; using ::name##f; }
#define KOPT_BINARY(name)                                                                   \
    template <class A, class B, class = decltype(sizeof(char[!__is_class(A) && !__is_class(B) ? 1 : -1]))> \
    __device__ inline double name(A a, B b) { return name(static_cast<double>(a), static_cast<double>(b)); } \
    namespace std { using ::name; using ::name##f; }

KOPT_UNARY(sqrt) KOPT_UNARY(cbrt) KOPT_UNARY(exp) KOPT_UNARY(exp2) KOPT_UNARY(expm1) KOPT_UNARY(fabs)
KOPT_UNARY(log) KOPT_UNARY(log2) KOPT_UNARY(log10) KOPT_UNARY(log1p) KOPT_UNARY(erf) KOPT_UNARY(erfc)
KOPT_UNARY(sin) KOPT_UNARY(cos) KOPT_UNARY(tan) KOPT_UNARY(asin) KOPT_UNARY(acos) KOPT_UNARY(atan)
KOPT_UNARY(sinh) KOPT_UNARY(cosh) KOPT_UNARY(tanh) KOPT_UNARY(asinh) KOPT_UNARY(acosh) KOPT_UNARY(atanh)
KOPT_UNARY(floor) KOPT_UNARY(ceil) KOPT_UNARY(round) KOPT_UNARY(trunc) KOPT_UNARY(rint) KOPT_UNARY(nearbyint)
KOPT_UNARY(lgamma) KOPT_UNARY(tgamma)
KOPT_BINARY(pow) KOPT_BINARY(fmod) KOPT_BINARY(fmin) KOPT_BINARY(fmax) KOPT_BINARY(atan2) KOPT_BINARY(hypot)
KOPT_BINARY(copysign) KOPT_BINARY(remainder)
#undef KOPT_UNARY
#undef KOPT_BINARY

namespace std {
using ::abs, ::fma, ::fmaf, ::frexp, ::ldexp, ::llrint, ::llround, ::lrint, ::lround, ::modf, ::nextafter, ::scalbn;
using ::isfinite, ::isinf, ::isnan, ::signbit;
}  // namespace std
