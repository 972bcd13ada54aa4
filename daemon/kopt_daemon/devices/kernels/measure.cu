// The GPU's side of timing, and of finding reads of shared memory that nothing wrote.

// Reads rather than writes, so that the timed kernel has no dirty lines to evict.
__global__ void kopt_flush(const uint4* data, u64 count, unsigned* sink) {
    unsigned folded = 0;
    FOR_EACH(i, count) {
        uint4 v = data[i];
        folded |= v.x | v.y | v.z | v.w;
    }
    if (folded == 0x9e3779b9) *sink = folded;  // Only so that the loads are not removed.
}

// Holds the stream until the host has queued a whole batch. The limit ends it if the host is itself waiting.
__global__ void kopt_hold(const volatile unsigned* released, u64 limit_ns) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (!*released && now - start < limit_ns);
}

// Shared memory keeps its contents between launches. One such block fills a multiprocessor's.
__global__ void kopt_poison_shared(unsigned words, unsigned pattern) {
    extern __shared__ unsigned shared[];
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x) ((volatile unsigned*)shared)[i] = pattern;
}

__global__ void kopt_empty() {}

__global__ void kopt_copy(const uint4* __restrict__ from, uint4* __restrict__ to) {
    u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x;
    to[i] = from[i];
}

// 16 independent fused multiply-adds a thread in each step.
__global__ void kopt_multiply_add(float* sink, int steps, float factor) {
    float values[16], total = 0;
    for (int j = 0; j < 16; ++j) values[j] = threadIdx.x + j;
#pragma unroll 16
    for (int step = 0; step < steps; ++step) {
        for (int j = 0; j < 16; ++j) values[j] = fmaf(values[j], factor, 1.0f);
    }
    for (int j = 0; j < 16; ++j) total += values[j];
    if (total == 0) *sink = total;
}
