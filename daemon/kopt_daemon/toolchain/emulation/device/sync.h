// Barriers and warp-level primitives. A barrier is known by its line: the optimizer may copy a call, or merge two.
#pragma once

#define KOPT_LINE int line = __builtin_LINE()

KOPT_INLINE void __syncthreads(KOPT_LINE) { kopt::barrier(line); }
KOPT_INLINE int __syncthreads_count(int vote, KOPT_LINE) { return kopt::counting_barrier(vote, line).yes; }
KOPT_INLINE int __syncthreads_or(int vote, KOPT_LINE) { return __syncthreads_count(vote, line) != 0; }
KOPT_INLINE int __syncthreads_and(int vote, KOPT_LINE) { return __syncthreads_count(!vote, line) == 0; }

// Programmatic dependent launch: kernels never overlap here.
KOPT_INLINE void cudaGridDependencySynchronize() {}
KOPT_INLINE void cudaTriggerProgrammaticLaunchCompletion() {}

KOPT_INLINE void __syncwarp(unsigned mask = ~0u) { kopt::exchange(kopt::WarpOp::sync, mask, 0, 0); }
KOPT_INLINE unsigned __activemask(KOPT_LINE) { return kopt::exchange(kopt::WarpOp::active, line, 0, 0); }
KOPT_INLINE unsigned __ballot_sync(unsigned mask, int vote) { return kopt::exchange(kopt::WarpOp::ballot, mask, vote != 0, 0); }
KOPT_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
KOPT_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
KOPT_INLINE int __uni_sync(unsigned mask, int vote) { return __all_sync(mask, vote) || !__any_sync(mask, vote); }

namespace kopt {

// CUDA has no overloads for integers narrower than int; they are promoted.
template <class T>
using Promoted = std::conditional_t<std::is_integral_v<T> && sizeof(T) < sizeof(int), int, T>;

template <class T>
using Word = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class T>
KOPT_INLINE Promoted<T> shuffle(unsigned mask, T value, unsigned source) {
    using Bits = Word<Promoted<T>>;
    return bits_as<Promoted<T>>(Bits(exchange(WarpOp::shuffle, mask, bits_as<Bits, Promoted<T>>(value), source & 31)));
}

KOPT_INLINE unsigned last_lane_of_section(int width) { return lane() | (width - 1); }

}  // namespace kopt

template <class T>
KOPT_INLINE auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return kopt::shuffle(mask, value, (kopt::lane() & -width) | (source & (width - 1)));
}

template <class T>
KOPT_INLINE auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    unsigned lane = kopt::lane();
    return kopt::shuffle(mask, value, (lane & (width - 1)) >= (delta & 31) ? lane - (delta & 31) : lane);
}

template <class T>
KOPT_INLINE auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    unsigned source = kopt::lane() + (delta & 31);
    return kopt::shuffle(mask, value, source <= kopt::last_lane_of_section(width) ? source : kopt::lane());
}

template <class T>
KOPT_INLINE auto __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
    unsigned source = kopt::lane() ^ (flipped & 31);
    return kopt::shuffle(mask, value, source <= kopt::last_lane_of_section(width) ? source : kopt::lane());
}

template <class T>
KOPT_INLINE unsigned __match_any_sync(unsigned mask, T value) {
    using Value = kopt::Promoted<T>;
    return kopt::exchange(kopt::WarpOp::match, mask, kopt::bits_as<kopt::Word<Value>, Value>(value), 0);
}

template <class T>
KOPT_INLINE unsigned __match_all_sync(unsigned mask, T value, int* same) {
    unsigned matching = __match_any_sync(mask, value);
    *same = matching == __ballot_sync(mask, 1);
    return *same ? mask : 0;
}

#define KOPT_REDUCE(name, op, T) \
    KOPT_INLINE T __reduce_##name##_sync(unsigned mask, T value) { return kopt::exchange(kopt::WarpOp::op, mask, value, 0); }

KOPT_REDUCE(add, add, int) KOPT_REDUCE(add, add, unsigned)
KOPT_REDUCE(min, min, int) KOPT_REDUCE(min, min, unsigned)
KOPT_REDUCE(max, max, int) KOPT_REDUCE(max, max, unsigned)
KOPT_REDUCE(and, bit_and, unsigned) KOPT_REDUCE(or, bit_or, unsigned) KOPT_REDUCE(xor, bit_xor, unsigned)
