// Reads, writes and generates elements of any type. KOPT_* name the members of Element, Contents, Pattern and Required.
typedef unsigned long long u64;

#define FOR_EACH(i, count) \
    for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += (u64)gridDim.x * blockDim.x)

struct View {
    char* data;
    long long element;
};

// One value laid over some of the contents; see devices/buffer_contents.py.
struct Overlay {
    long long pattern;  // Negative if there is none.
    u64 bits, either_sign, length, phase;
    const u64* listed;  // A bit for each group of `length` elements.
    u64 listed_words;
};

// Contents are a pure function of the index, so inputs are checked without keeping a copy of them.
struct FillSpec {
    u64 seed;
    double low, high;  // The valid values, if low < high.
    int element, contents;
    char* given;  // The contents themselves, where a capture or a function gave them.
    u64 given_count;  // Past these, floats start again and the last integer is repeated.
    u64 segments;  // One less than the count, for sorted offsets; else 0.
    u64 distinct;  // Whether each valid value is drawn at most once.
    u64 lanes, integer_lanes;  // For structs of floats and integers: their elements, and a bit for each integer.
    const u64* planted;  // Bit patterns that replace about half of the contents.
    u64 planted_count;
    Overlay overlay;
};

__device__ inline bool is_integer_lane(const FillSpec& spec, u64 i) {
    return spec.integer_lanes && (spec.integer_lanes >> i % spec.lanes & 1);
}

__device__ inline bool is_float(int element) { return element >= KOPT_F16; }

__device__ inline bool is_signed(int element) {
    return element == KOPT_I8 || element == KOPT_I16 || element == KOPT_I32 || element == KOPT_I64;
}

__device__ inline int size_of(int element) {
    switch (element) {
        case KOPT_BOOL: case KOPT_I8: case KOPT_U8: return 1;
        case KOPT_I16: case KOPT_U16: case KOPT_F16: case KOPT_BF16: return 2;
        case KOPT_I32: case KOPT_U32: case KOPT_F32: return 4;
        default: return 8;
    }
}

__device__ inline u64 load(View view, u64 i) {
    switch (size_of(view.element)) {
        case 1: return ((unsigned char*)view.data)[i];
        case 2: return ((unsigned short*)view.data)[i];
        case 4: return ((unsigned*)view.data)[i];
        default: return ((u64*)view.data)[i];
    }
}

__device__ inline void store(View view, u64 i, u64 bits) {
    switch (size_of(view.element)) {
        case 1: ((unsigned char*)view.data)[i] = (unsigned char)bits; break;
        case 2: ((unsigned short*)view.data)[i] = (unsigned short)bits; break;
        case 4: ((unsigned*)view.data)[i] = (unsigned)bits; break;
        default: ((u64*)view.data)[i] = bits;
    }
}

__device__ inline double decode(int element, u64 bits) {
    if (element == KOPT_F32) return __uint_as_float((unsigned)bits);
    if (element == KOPT_BF16) return __uint_as_float((unsigned)bits << 16);
    if (element == KOPT_F64) return __longlong_as_double((long long)bits);
    unsigned rest = bits & 0x7fff;
    float size = rest < 0x400    ? rest * 0x1p-24f
                 : rest < 0x7c00 ? __uint_as_float((rest << 13) + (112u << 23))
                                 : __uint_as_float(rest << 13 | 0x7f800000u);
    return bits & 0x8000 ? -size : size;
}

// Truncates the 16-bit types: a generated input only has to be representable.
__device__ inline u64 encode(int element, double value) {
    if (element == KOPT_F64) return (u64)__double_as_longlong(value);
    unsigned bits = __float_as_uint((float)value);
    if (element == KOPT_F32) return bits;
    if (element == KOPT_BF16) return bits >> 16;
    float size = __uint_as_float(bits & 0x7fffffff);
    unsigned rest = size < 0x1p-14f   ? (unsigned)(size * 0x1p24f)
                    : size < 65504.0f ? ((bits & 0x7fffffff) - (112u << 23)) >> 13
                                      : 0x7bff;
    return (bits >> 16 & 0x8000) | rest;
}

__device__ inline u64 mix(u64 seed, u64 i) {
    u64 x = seed + i * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

__device__ inline double unit(u64 random) { return (long long)(random >> 11) * 0x1p-53; }

__device__ inline double draw_float(const FillSpec& spec, u64 i, u64 random) {
    bool narrow = spec.element == KOPT_F16;
    double bell = 2 * (unit(random) + unit(random << 32 | random >> 32) - 1);
    // bfloat16 steps by 4 up there, so a small spread is one value and now and then its neighbour.
    double shift = spec.element == KOPT_BF16 ? 1001.25 : 1000;
    switch (spec.contents) {
        case KOPT_POSITIVE: return 0.0625 + unit(random);
        case KOPT_TINY: return bell * (narrow ? 1e-3 : 1e-6);
        case KOPT_HUGE: return bell * (narrow ? 100 : 1e5);
        case KOPT_SHIFTED_UP: return bell + shift;
        case KOPT_SHIFTED_DOWN: return bell - shift;
        case KOPT_HUGE_POSITIVE: return (1 + unit(random)) * (narrow ? 1e3 : 1e6);
        case KOPT_HUGE_NEGATIVE: return (1 + unit(random)) * (narrow ? -1e3 : -1e6);
        // Every product of two overflows the type, and half of it does not.
        case KOPT_OVERFLOWING: return (bell < 0 ? -1 : 1) * (1 + 0.41 * unit(random << 40)) * (narrow ? 0x1p8 : 0x1p64);
        case KOPT_NEAR_LIMIT: return (bell < 0 ? -1 : 1) * (1 + unit(random << 40)) * 0x1p15;
        case KOPT_VAST: return bell * (spec.element == KOPT_F64 ? 0x1p600 : 0x1p80);
        case KOPT_MINUTE: return bell * (spec.element == KOPT_F64 ? 0x1p-600 : 0x1p-80);
        // Ties, both between elements and in rounding.
        case KOPT_COARSE: return (long long)(bell * 16) * 0.25;
        // The extremes lie at the very ends, where a random input almost never has them.
        case KOPT_RISING: return (long long)i * 0x1p-8;
        case KOPT_FALLING: return (long long)i * -0x1p-8;
        // Few significant bits, so that every summation order stays exact for as long as it can.
        case KOPT_CONSTANT: return 0.75 + 0.25 * (spec.seed % 2 * 2);
        case KOPT_SKEWED: return bell * 0x1p-9 * (1 << (random >> 3 & 15));
        case KOPT_SPARSE: return random % 16 == 0 ? bell : 0;
        case KOPT_ZERO: return 0;
        default: return bell;
    }
}

// A place between 0 and 1 in a range of valid values.
__device__ inline double draw_position(const FillSpec& spec, u64 random) {
    double u = unit(random);
    switch (spec.contents) {
        case KOPT_TINY: return u / 16;
        case KOPT_SHIFTED_UP: return 0.9375 + u / 16;
        case KOPT_COARSE: return (long long)(u * 4) * 0.25;
        case KOPT_CONSTANT: return unit(mix(spec.seed, 0));
        case KOPT_SKEWED: return u * u * u * u * u * u;
        case KOPT_SPARSE: return random % 16 == 0 ? u : 0;
        case KOPT_EMPTY_MASK: case KOPT_ZERO: return 0;
        default: return u;
    }
}

__device__ inline bool draw_mask(const FillSpec& spec, u64 random) {
    switch (spec.contents) {
        case KOPT_CONSTANT: return true;
        case KOPT_SPARSE: return random % 16 == 0;
        case KOPT_EMPTY_MASK: case KOPT_ZERO: return false;
        case KOPT_SKEWED: return random % 16 != 0;
        default: return random % 2;
    }
}

__device__ inline long long draw_integer(const FillSpec& spec, u64 random) {
    int element = spec.element, bytes = size_of(element);
    bool fills = bytes == 1 || !is_signed(element);  // An unsigned word may pack smaller numbers into all its bits.
    if (spec.contents == KOPT_FULL_RANGE) {
        u64 least = 1ull << (8 * bytes - 1);
        return random % 8 ? mix(random, 0) : least - (random >> 3 & 1);
    }
    if (spec.contents == KOPT_HUGE) return (long long)random >> (fills ? 0 : 65 - 8 * bytes);
    if (spec.contents == KOPT_HUGE_POSITIVE && bytes >= 4) return (long long)(unit(random) * 100000);
    long long value = (long long)(draw_position(spec, random) * (bytes == 1 ? 256 : 1000));
    if (!is_signed(element) || bytes == 1) return value;
    if (spec.contents == KOPT_SHIFTED_DOWN) return -1 - value;
    return spec.contents == KOPT_SIGNED ? value - 500 : value;
}

// Item `i` of a random permutation of the numbers below `count`. Each round is a bijection on the next power of two.
__device__ inline u64 permuted(u64 seed, u64 i, u64 count) {
    int bits = 1;
    while (bits < 63 && 1ull << bits < count) ++bits;
    u64 x = i % count;
    do {
        for (u64 round = 0; round < 3; ++round) {
            u64 key = mix(seed, round);
            x = (x * (key | 1) + (key >> 32)) & ((1ull << bits) - 1);
            x ^= x >> (bits + 1) / 2;
        }
    } while (x >= count);
    return x;
}

// An infinity of either sign, or a NaN.
__device__ inline u64 nonfinite(int element, u64 random) {
    int sign = 8 * size_of(element) - 1;
    int fraction = element == KOPT_F16 ? 10 : element == KOPT_BF16 ? 7 : element == KOPT_F32 ? 23 : 52;
    u64 infinity = (1ull << sign) - (1ull << fraction);
    return infinity | (random % 3 == 1 ? 1ull << sign : random % 3 == 2 ? 1ull << (fraction - 1) : 0);
}

__device__ inline long long draw_offset(const FillSpec& spec, u64 i);

// Which of the planted patterns an element holds, or -1. A quarter lie in runs of eight, and a quarter alone.
__device__ inline long long planted_choice(const FillSpec& spec, u64 i) {
    if (spec.planted_count == 0) return -1;
    u64 run = mix(~spec.seed, i / 8), alone = mix(run, i);
    if (run % 4 == 0) return (run >> 8) % spec.planted_count;
    return alone % 3 == 0 ? (long long)((alone >> 8) % spec.planted_count) : -1;
}

__device__ inline bool is_overlaid(const FillSpec& spec, u64 i) {
    const Overlay& overlay = spec.overlay;
    if (overlay.pattern < 0) return false;
    u64 length = overlay.length, row = i / length, column = i % length, seed = ~spec.seed + 1;
    switch (overlay.pattern) {
        case KOPT_PATTERN_SCATTERED: return (mix(seed, i / 3) % 3 + overlay.phase) % 3 == i % 3;
        case KOPT_PATTERN_RARE: return mix(seed, i / 61) % 61 == i % 61;
        case KOPT_PATTERN_ENDS: return column < 4 || column + 4 >= length || (column + 1) % 65536 < 2;
        case KOPT_PATTERN_EVERYWHERE: return true;
        case KOPT_PATTERN_PERIODIC: return column == 0 || row < overlay.phase;
        case KOPT_PATTERN_ITEMS:
        case KOPT_PATTERN_LISTED: return row / 64 < overlay.listed_words && overlay.listed[row / 64] >> row % 64 & 1;
    }
    u64 cut = mix(seed, row) % length;
    switch (row % 5) {
        case 0: return column + length / 16 + 1 < length;
        case 1: return true;
        case 2: return column > cut;
        case 3: return column < cut;
        default: return column != cut;
    }
}

__device__ inline u64 generate(const FillSpec& spec, u64 i) {
    int element = spec.element;
    u64 mask = ~0ull >> (64 - 8 * size_of(element)), random = mix(spec.seed, i);
    if (spec.contents == KOPT_POISON) return (is_float(element) ? ~0ull : 0xa5a5a5a5a5a5a5a5ull) & mask;
    if (is_overlaid(spec, i)) return spec.overlay.bits ^ (random & spec.overlay.either_sign) << (8 * size_of(element) - 1);
    if (long long choice = planted_choice(spec, i); choice >= 0) return spec.planted[choice] & mask;
    if (spec.given) {
        u64 count = spec.given_count;
        return load(View{spec.given, element}, i < count ? i : is_float(element) ? i % count : count - 1);
    }
    // Small, so that no jitter of the floats around them changes them, and often 0, as flags are.
    if (is_integer_lane(spec, i)) return random % 4 ? (u64)(draw_position(spec, random) * 1000) : random >> 2 & 1;
    if (spec.segments) return (u64)draw_offset(spec, i) & mask;
    if (spec.distinct) {
        bool is_padded = spec.contents == KOPT_PADDED;
        long long first = is_padded ? 0 : (long long)spec.low;
        if (is_padded && i % 8 == 0) return (long long)spec.low & mask;
        u64 count = (long long)spec.high - first;
        return (first + (spec.contents == KOPT_RISING ? i % count : permuted(spec.seed, i, count))) & mask;
    }
    if (spec.contents == KOPT_PADDED) return (long long)(i % 8 ? unit(random) * spec.high : spec.low) & mask;
    if (spec.low < spec.high) {
        double offset = draw_position(spec, random) * (spec.high - spec.low);
        if (is_float(element)) return encode(element, spec.low + offset);
        return (u64)((long long)spec.low + (long long)offset) & mask;
    }
    if (spec.contents == KOPT_NONFINITE && is_float(element) && random % 16 == 0) {
        return nonfinite(element, random >> 4);
    }
    if (is_float(element)) return encode(element, draw_float(spec, i, random));
    return element == KOPT_BOOL ? draw_mask(spec, random) : (u64)draw_integer(spec, random) & mask;
}
