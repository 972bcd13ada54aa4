// Integer intrinsics, and min and max.
#pragma once

template <class A, class B, kopt::IfNumbers<A, B> = 0>
KOPT_INLINE constexpr auto min(A a, B b) {
    decltype(a + b) x = a, y = b;
    return y < x || x != x ? y : x;
}

template <class A, class B, kopt::IfNumbers<A, B> = 0>
KOPT_INLINE constexpr auto max(A a, B b) {
    decltype(a + b) x = a, y = b;
    return y > x || x != x ? y : x;
}

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
    x = (x >> 1 & 0x5555555555555555) | (x & 0x5555555555555555) << 1;
    x = (x >> 2 & 0x3333333333333333) | (x & 0x3333333333333333) << 2;
    return __builtin_bswap64((x >> 4 & 0x0f0f0f0f0f0f0f0f) | (x & 0x0f0f0f0f0f0f0f0f) << 4);
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return int64_t{a} * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t{a} * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t{a} * b >> 64; }
inline int __hadd(int a, int b) { return (int64_t{a} + b) >> 1; }
inline int __rhadd(int a, int b) { return (int64_t{a} + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (uint64_t{a} + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (uint64_t{a} + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned c) { return max(a, b) - min(a, b) + c; }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return max(a, b) - min(a, b) + c; }

namespace kopt {

inline uint64_t joined(unsigned low, unsigned high) { return uint64_t{high} << 32 | low; }

// Applies `apply` to each part of two words, and packs the results.
template <class Part, class Function>
inline unsigned partwise(unsigned a, unsigned b, Function apply) {
    unsigned packed = 0;
    for (unsigned shift = 0; shift < 32; shift += 8 * sizeof(Part))
        packed |= unsigned(std::make_unsigned_t<Part>(apply(Part(a >> shift), Part(b >> shift)))) << shift;
    return packed;
}

template <class Part>
inline int dot4(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += Part(a >> shift) * Part(b >> shift);
    return sum;
}

// The GPU's conversion to an integer: out-of-range values saturate, and NaN gives zero.
template <class Integer>
inline Integer saturate(double x) {
    using Limits = std::numeric_limits<Integer>;
    return x != x ? 0 : x <= double(Limits::min()) ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : Integer(x);
}

}  // namespace kopt

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return kopt::joined(low, high) << (n & 31) >> 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned n) { return kopt::joined(low, high) << min(n, 32u) >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return kopt::joined(low, high) >> (n & 31); }
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned n) { return kopt::joined(low, high) >> min(n, 32u); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (kopt::joined(low, high) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline int __dp4a(int a, int b, int c) { return kopt::dot4<int8_t>(a, b, c); }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) { return kopt::dot4<uint8_t>(a, b, c); }
inline int __dp4a(char4 a, char4 b, int c) { return __dp4a(kopt::bits_as<int>(a), kopt::bits_as<int>(b), c); }
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned c) { return __dp4a(kopt::bits_as<unsigned>(a), kopt::bits_as<unsigned>(b), c); }

#define KOPT_PARTWISE(name, T, result) \
    inline unsigned name(unsigned x, unsigned y) { return kopt::partwise<T>(x, y, [](int a, int b) { return result; }); }
#define KOPT_PARTWISE_BY_SIGN(sign, count, T)                            \
    KOPT_PARTWISE(__vadd##sign##s##count, T, kopt::saturate<T>(a + b))   \
    KOPT_PARTWISE(__vsub##sign##s##count, T, kopt::saturate<T>(a - b))   \
    KOPT_PARTWISE(__vabsdiff##sign##count, T, abs(a - b))                \
    KOPT_PARTWISE(__vmin##sign##count, T, min(a, b))                     \
    KOPT_PARTWISE(__vmax##sign##count, T, max(a, b))                     \
    KOPT_PARTWISE(__vcmplt##sign##count, T, -(a < b))                    \
    KOPT_PARTWISE(__vcmple##sign##count, T, -(a <= b))                   \
    KOPT_PARTWISE(__vcmpgt##sign##count, T, -(a > b))                    \
    KOPT_PARTWISE(__vcmpge##sign##count, T, -(a >= b))
#define KOPT_SIMD(count, Signed, Unsigned)             \
    KOPT_PARTWISE(__vadd##count, Unsigned, a + b)      \
    KOPT_PARTWISE(__vsub##count, Unsigned, a - b)      \
    KOPT_PARTWISE(__vcmpeq##count, Unsigned, -(a == b)) \
    KOPT_PARTWISE(__vcmpne##count, Unsigned, -(a != b)) \
    KOPT_PARTWISE_BY_SIGN(s, count, Signed) KOPT_PARTWISE_BY_SIGN(u, count, Unsigned)

KOPT_SIMD(2, int16_t, uint16_t)
KOPT_SIMD(4, int8_t, uint8_t)
