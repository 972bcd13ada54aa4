// half and bfloat16. Each operation is done in double and rounded once.
#pragma once

namespace kopt {

template <int Fraction>
__attribute__((const)) inline uint16_t narrow_bits(double value, Rounding mode) {
    constexpr int bias = (1 << (14 - Fraction)) - 1;
    constexpr uint64_t infinity = 0x7fff >> Fraction << Fraction, one = 1;
    uint64_t bits = bits_as<uint64_t>(value), sign = bits >> 48 & 0x8000, magnitude = bits << 1 >> 1;
    if (value != value) return 0x7fff;
    if (!magnitude || magnitude >> 52 == 0x7ff) return sign | (magnitude ? infinity : 0);
    int exponent = int(magnitude >> 52) - 1023 + bias;
    int dropped = min(52 - Fraction + max(1 - exponent, 0), 60);
    uint64_t digits = (magnitude & ((one << 52) - 1)) | one << 52, unit = one << dropped;
    bool outward = mode == (sign ? Rounding::rd : Rounding::ru);
    digits += mode == Rounding::rn ? unit / 2 - 1 + (digits >> dropped & 1) : outward ? unit - 1 : 0;
    uint64_t result = (uint64_t(max(exponent - 1, 0)) << Fraction) + (digits >> dropped);
    return sign | min(result, mode == Rounding::rn || outward ? infinity : infinity - 1);
}

template <int Fraction>
KOPT_INLINE float widen(unsigned bits) {
    if (Fraction == 7) return bits_as<float>(bits << 16);
    unsigned sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest < 0x400) return bits_as<float>(sign | bits_as<unsigned>(int(rest) * 0x1p-24f));
    return bits_as<float>(sign | ((rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000)));
}

template <int Fraction>
struct alignas(2) RawNarrow {
    unsigned short x;
};

#define KOPT_NARROW_ARITHMETIC(op)                                                             \
    friend KOPT_INLINE Narrow operator op(Narrow a, Narrow b) { return a.wide() op b.wide(); } \
    friend KOPT_INLINE Narrow& operator op##=(Narrow& a, Narrow b) { return a = a op b; }
#define KOPT_NARROW_COMPARISON(op) \
    friend KOPT_INLINE bool operator op(Narrow a, Narrow b) { return a.wide() op b.wide(); }

template <int Fraction>
struct alignas(2) Narrow {
    unsigned short bits;

    Narrow() = default;
    KOPT_INLINE constexpr Narrow(RawNarrow<Fraction> raw) : bits(raw.x) {}
    template <class T, IfNumbers<T> = 0>
    KOPT_INLINE Narrow(T value, Rounding mode = Rounding::rn) : bits(narrow_bits<Fraction>(value, mode)) {}
    template <int Other>
    explicit Narrow(Narrow<Other> other) : Narrow(other.wide()) {}

    KOPT_INLINE operator float() const { return widen<Fraction>(bits); }
    KOPT_INLINE operator RawNarrow<Fraction>() const { return {bits}; }
    KOPT_INLINE double wide() const { return widen<Fraction>(bits); }

    KOPT_NARROW_ARITHMETIC(+) KOPT_NARROW_ARITHMETIC(-) KOPT_NARROW_ARITHMETIC(*) KOPT_NARROW_ARITHMETIC(/)
    KOPT_NARROW_COMPARISON(==) KOPT_NARROW_COMPARISON(!=) KOPT_NARROW_COMPARISON(<)
    KOPT_NARROW_COMPARISON(<=) KOPT_NARROW_COMPARISON(>) KOPT_NARROW_COMPARISON(>=)
    friend Narrow operator+(Narrow a) { return a; }
    friend Narrow operator-(Narrow a) { return -a.wide(); }
    friend Narrow& operator++(Narrow& a) { return a += 1; }
    friend Narrow& operator--(Narrow& a) { return a -= 1; }
};

#define KOPT_PAIR_ARITHMETIC(op)                                                             \
    friend KOPT_INLINE Pair operator op(Pair a, Pair b) { return {a.x op b.x, a.y op b.y}; } \
    friend KOPT_INLINE Pair& operator op##=(Pair& a, Pair b) { return a = a op b; }
#define KOPT_PAIR_COMPARISON(op) \
    friend bool operator op(Pair a, Pair b) { return a.x op b.x && a.y op b.y; }

template <class T>
struct alignas(4) Pair {
    T x, y;

    Pair() = default;
    KOPT_INLINE constexpr Pair(T x, T y) : x(x), y(y) {}

    KOPT_PAIR_ARITHMETIC(+) KOPT_PAIR_ARITHMETIC(-) KOPT_PAIR_ARITHMETIC(*) KOPT_PAIR_ARITHMETIC(/)
    KOPT_PAIR_COMPARISON(==) KOPT_PAIR_COMPARISON(!=) KOPT_PAIR_COMPARISON(<)
    KOPT_PAIR_COMPARISON(<=) KOPT_PAIR_COMPARISON(>) KOPT_PAIR_COMPARISON(>=)
    friend Pair operator-(Pair a) { return {-a.x, -a.y}; }
};

}  // namespace kopt

using __half = kopt::Narrow<10>;
using __half_raw = kopt::RawNarrow<10>;
using __half2 = kopt::Pair<__half>;
using __nv_bfloat16 = kopt::Narrow<7>;
using __nv_bfloat16_raw = kopt::RawNarrow<7>;
using __nv_bfloat162 = kopt::Pair<__nv_bfloat16>;

// Each defines a function of T, and its twin on pairs. `result` sees the arguments as the doubles a, b and c.
#define KOPT_UNARY(T, name, twin, result)                 \
    inline T name(T x) { double a = x; return result; }   \
    inline kopt::Pair<T> twin(kopt::Pair<T> p) { return {name(p.x), name(p.y)}; }
#define KOPT_BINARY(T, R, name, twin, result)                           \
    inline R name(T x, T y) { double a = x, b = y; return result; }     \
    inline kopt::Pair<T> twin(kopt::Pair<T> p, kopt::Pair<T> q) { return {name(p.x, q.x), name(p.y, q.y)}; }
#define KOPT_TERNARY(T, name, twin, result)                                     \
    inline T name(T x, T y, T z) { double a = x, b = y, c = z; return result; } \
    inline kopt::Pair<T> twin(kopt::Pair<T> p, kopt::Pair<T> q, kopt::Pair<T> r) { return {name(p.x, q.x, r.x), name(p.y, q.y, r.y)}; }

#define KOPT_FUNCTION(T, name, result) KOPT_UNARY(T, h##name, h2##name, result)
#define KOPT_OPERATION(T, name, op)                                \
    KOPT_BINARY(T, T, __h##name, __h##name##2, a op b)             \
    KOPT_BINARY(T, T, __h##name##_rn, __h##name##2_rn, a op b)     \
    KOPT_BINARY(T, T, __h##name##_sat, __h##name##2_sat, min(max(a op b, 0), 1))
#define KOPT_TEST(T, name, result)                          \
    KOPT_BINARY(T, bool, __h##name, __h##name##2, result)   \
    inline bool __hb##name##2(kopt::Pair<T> p, kopt::Pair<T> q) { return __h##name(p.x, q.x) && __h##name(p.y, q.y); }
#define KOPT_COMPARISON(T, name, result) KOPT_TEST(T, name, result) KOPT_TEST(T, name##u, a != a || b != b || (result))

#define KOPT_FROM(from, From, name, T, mode) \
    inline T __##from##2##name##_##mode(From x) { return T(x, kopt::Rounding::mode); }
#define KOPT_CONVERSIONS(name, T, mode)                                                                         \
    KOPT_TO_INTEGERS(name, T, mode)                                                                             \
    KOPT_TO_INTEGER(name, T, short, short, mode) KOPT_TO_INTEGER(name, T, ushort, unsigned short, mode)         \
    KOPT_FROM(float, float, name, T, mode) KOPT_FROM(int, int, name, T, mode)                                   \
    KOPT_FROM(uint, unsigned, name, T, mode) KOPT_FROM(short, short, name, T, mode)                             \
    KOPT_FROM(ushort, unsigned short, name, T, mode) KOPT_FROM(ll, long long, name, T, mode)                    \
    KOPT_FROM(ull, unsigned long long, name, T, mode)

#define KOPT_NARROW_TYPE(name, T, T2)                                                                           \
    KOPT_CONVERSIONS(name, T, rn) KOPT_CONVERSIONS(name, T, rz)                                                 \
    KOPT_CONVERSIONS(name, T, rd) KOPT_CONVERSIONS(name, T, ru)                                                 \
    KOPT_INLINE T __float2##name(float x) { return x; }                                                         \
    KOPT_INLINE T __double2##name(double x) { return x; }                                                       \
    KOPT_INLINE float __##name##2float(T x) { return x; }                                                       \
    inline T2 make_##name##2(T x, T y) { return {x, y}; }                                                       \
    inline T2 __halves2##name##2(T x, T y) { return {x, y}; }                                                   \
    inline T2 __##name##2##name##2(T x) { return {x, x}; }                                                      \
    inline T2 __float2##name##2_rn(float x) { return {x, x}; }                                                  \
    inline T2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                                        \
    inline T2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                                            \
    inline T2 __float22##name##2_rn(double2 v) { return {v.x, v.y}; }                                           \
    inline float2 __##name##22float2(T2 p) { return {p.x, p.y}; }                                               \
    inline float __low2float(T2 p) { return p.x; }                                                              \
    inline float __high2float(T2 p) { return p.y; }                                                             \
    inline T __low2##name(T2 p) { return p.x; }                                                                 \
    inline T __high2##name(T2 p) { return p.y; }                                                                \
    inline T2 __low2##name##2(T2 p) { return {p.x, p.x}; }                                                      \
    inline T2 __high2##name##2(T2 p) { return {p.y, p.y}; }                                                     \
    inline T2 __lows2##name##2(T2 p, T2 q) { return {p.x, q.x}; }                                               \
    inline T2 __highs2##name##2(T2 p, T2 q) { return {p.y, q.y}; }                                              \
    inline T2 __lowhigh2highlow(T2 p) { return {p.y, p.x}; }                                                    \
    inline short __##name##_as_short(T x) { return x.bits; }                                                    \
    inline unsigned short __##name##_as_ushort(T x) { return x.bits; }                                          \
    inline T __short_as_##name(short x) { return kopt::bits_as<T>(x); }                                         \
    inline T __ushort_as_##name(unsigned short x) { return kopt::bits_as<T>(x); }                               \
    inline bool __hisnan(T x) { return x != x; }                                                                \
    inline T2 __hisnan2(T2 p) { return {__hisnan(p.x), __hisnan(p.y)}; }                                        \
    inline int __hisinf(T x) { return __builtin_isinf_sign(x.wide()); }                                         \
    KOPT_OPERATION(T, add, +) KOPT_OPERATION(T, sub, -) KOPT_OPERATION(T, mul, *)                               \
    KOPT_BINARY(T, T, __hdiv, __h2div, a / b)                                                                   \
    KOPT_BINARY(T, T, __hmin, __hmin2, min(a, b)) KOPT_BINARY(T, T, __hmax, __hmax2, max(a, b))                 \
    KOPT_BINARY(T, T, __hmin_nan, __hmin2_nan, a != a || a < b ? a : b)                                         \
    KOPT_BINARY(T, T, __hmax_nan, __hmax2_nan, a != a || a > b ? a : b)                                         \
    KOPT_TERNARY(T, __hfma, __hfma2, a * b + c)                                                                 \
    KOPT_TERNARY(T, __hfma_sat, __hfma2_sat, min(max(a * b + c, 0), 1))                                         \
    KOPT_TERNARY(T, __hfma_relu, __hfma2_relu, a * b + c < 0 ? 0 : a * b + c)                                   \
    KOPT_UNARY(T, __hneg, __hneg2, -a) KOPT_UNARY(T, __habs, __habs2, fabs(a))                                  \
    KOPT_COMPARISON(T, eq, a == b) KOPT_COMPARISON(T, ne, a < b || a > b) KOPT_COMPARISON(T, lt, a < b)         \
    KOPT_COMPARISON(T, le, a <= b) KOPT_COMPARISON(T, gt, a > b) KOPT_COMPARISON(T, ge, a >= b)                 \
    KOPT_FUNCTION(T, sqrt, sqrt(a)) KOPT_FUNCTION(T, rsqrt, rsqrt(a)) KOPT_FUNCTION(T, rcp, 1 / a)              \
    KOPT_FUNCTION(T, exp, exp(a)) KOPT_FUNCTION(T, exp2, exp2(a)) KOPT_FUNCTION(T, exp10, exp10(a))             \
    KOPT_FUNCTION(T, log, log(a)) KOPT_FUNCTION(T, log2, log2(a)) KOPT_FUNCTION(T, log10, log10(a))             \
    KOPT_FUNCTION(T, sin, sin(a)) KOPT_FUNCTION(T, cos, cos(a)) KOPT_FUNCTION(T, tanh, tanh(a))                 \
    KOPT_FUNCTION(T, ceil, ceil(a)) KOPT_FUNCTION(T, floor, floor(a)) KOPT_FUNCTION(T, trunc, trunc(a))         \
    KOPT_FUNCTION(T, rint, rint(a))

KOPT_NARROW_TYPE(half, __half, __half2)
KOPT_NARROW_TYPE(bfloat16, __nv_bfloat16, __nv_bfloat162)
