// Cache-hinted accesses, fences and atomics. One host thread runs the whole grid, so plain accesses are atomic.
#pragma once

#define KOPT_LOAD(name) \
    template <class T>  \
    KOPT_INLINE T name(const T* address) { return *address; }
#define KOPT_STORE(name) \
    template <class T>   \
    KOPT_INLINE void name(T* address, kopt::Exactly<T> value) { *address = value; }

KOPT_LOAD(__ldg) KOPT_LOAD(__ldca) KOPT_LOAD(__ldcg) KOPT_LOAD(__ldcs) KOPT_LOAD(__ldlu) KOPT_LOAD(__ldcv)
KOPT_STORE(__stwb) KOPT_STORE(__stcg) KOPT_STORE(__stcs) KOPT_STORE(__stwt)

inline void __threadfence() { kopt::hand_over(); }
inline void __threadfence_block() { kopt::hand_over(); }
inline void __threadfence_system() { kopt::hand_over(); }
inline void __nanosleep(unsigned) {}

namespace kopt {

// Left uninstrumented, or the race check would take it for a plain read and a plain write.
template <class T, class Change>
__attribute__((noinline)) KOPT_UNCHECKED T replace(T* address, T operand, T other, Change change) {
    T old = *address;
    *address = change(old, operand, other);
    return old;
}

template <class T, class Change>
KOPT_INLINE T atomically(T* address, T operand, T other, Change change) {
    if (kChecked) check_atomic(address, sizeof(T));
    return replace(address, operand, other, change);
}

template <class T>
KOPT_INLINE T sum(T a, T b) { return a + b; }
KOPT_INLINE float2 sum(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
KOPT_INLINE float4 sum(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

}  // namespace kopt

#define KOPT_SCOPED_ATOMIC(name, result)                                               \
    template <class T>                                                                 \
    KOPT_INLINE T name(T* address, kopt::Exactly<T> value) {                           \
        return kopt::atomically(address, value, value, [](T old, T x, T) -> T { return result; }); \
    }
#define KOPT_SCOPED_CAS(name)                                                          \
    template <class T>                                                                 \
    KOPT_INLINE T name(T* address, kopt::Exactly<T> expected, kopt::Exactly<T> value) { \
        return kopt::atomically(address, expected, value, [](T old, T wanted, T x) { return old == wanted ? x : old; }); \
    }
#define KOPT_ATOMIC(name, result) \
    KOPT_SCOPED_ATOMIC(name, result) KOPT_SCOPED_ATOMIC(name##_block, result) KOPT_SCOPED_ATOMIC(name##_system, result)

KOPT_ATOMIC(atomicAdd, kopt::sum(old, x))
KOPT_ATOMIC(atomicSub, old - x)
KOPT_ATOMIC(atomicExch, (kopt::hand_over(), x))  // As the release of a lock.
KOPT_ATOMIC(atomicMin, min(old, x))
KOPT_ATOMIC(atomicMax, max(old, x))
KOPT_ATOMIC(atomicAnd, old & x)
KOPT_ATOMIC(atomicOr, old | x)
KOPT_ATOMIC(atomicXor, old ^ x)
KOPT_ATOMIC(atomicInc, old >= x ? 0 : old + 1)
KOPT_ATOMIC(atomicDec, old == 0 || old > x ? x : old - 1)
KOPT_SCOPED_CAS(atomicCAS) KOPT_SCOPED_CAS(atomicCAS_block) KOPT_SCOPED_CAS(atomicCAS_system)
