// Vector types, with CUDA's alignment.
#pragma once

#define KOPT_VECTOR4(name, T, alignment)         \
    struct alignas(alignment) name { T x, y, z, w; }; \
    KOPT_INLINE constexpr name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }

#define KOPT_VECTORS(name, T)                                                      \
    struct name##1 { T x; };                                                       \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
    struct name##3 { T x, y, z; };                                                 \
    KOPT_INLINE constexpr name##1 make_##name##1(T x) { return {x}; }              \
    KOPT_INLINE constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }      \
    KOPT_INLINE constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    KOPT_VECTOR4(name##4, T, sizeof(T) < 4 ? 4 * sizeof(T) : 16)

#define KOPT_WIDE_VECTORS(name, T) KOPT_VECTORS(name, T) KOPT_VECTOR4(name##4_16a, T, 16) KOPT_VECTOR4(name##4_32a, T, 32)

KOPT_VECTORS(char, signed char)
KOPT_VECTORS(uchar, unsigned char)
KOPT_VECTORS(short, short)
KOPT_VECTORS(ushort, unsigned short)
KOPT_VECTORS(int, int)
KOPT_VECTORS(uint, unsigned)
KOPT_VECTORS(float, float)
KOPT_WIDE_VECTORS(long, long)
KOPT_WIDE_VECTORS(ulong, unsigned long)
KOPT_WIDE_VECTORS(longlong, long long)
KOPT_WIDE_VECTORS(ulonglong, unsigned long long)
KOPT_WIDE_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};
