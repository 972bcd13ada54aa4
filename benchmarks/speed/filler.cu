// What surrounds a kernel in a long file. It is repeated, each time with another number in its names.
#define LIMIT_NUMBER 64
struct Pair_NUMBER { float low, high; };

__device__ float clamp_NUMBER(float value, Pair_NUMBER range) {
    return fminf(fmaxf(value, range.low), range.high);
}

float total_NUMBER(const float* values, int count) {
    float total = 0;
    for (int i = 0; i < count && i < LIMIT_NUMBER; ++i) total += values[i];
    return total;
}

