// Goes ahead of the statements that are cut out of an original's launchers, after host_prelude.h.
extern "C" void kopt_begin();

namespace kopt {

// An input is two words: its value as an integer, and as a double. A struct is filled with the first.
// Its own comparisons are not the launcher's.
template <class T> __attribute__((noinline, no_sanitize_coverage)) T input(const long long* words, int index) {
    words += 2 * index;
    if constexpr (std::is_floating_point_v<T>) {
        return from_words<double>(words[1]);
    } else if constexpr (std::is_scalar_v<T>) {
        return (T)words[0];
    } else {
        alignas(T) unsigned char bytes[sizeof(T)];
        for (size_t at = 0; at < sizeof(T); ++at) bytes[at] = words[0] >> at % 8 * 8;
        return *(T*)bytes;
    }
}

// An input whose type nothing declares is an integer or a `void*`, which the runtime's own template would not convert.
template <class... Parameters, class... Arguments>
cudaError_t launch_converted(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
    return cudaLaunchKernelEx(config, kernel, (Parameters)arguments...);
}

}  // namespace kopt

#define cudaLaunchKernelEx kopt::launch_converted

// What host_build.py points a call at when nothing defines it.
extern "C" {
long long kopt_unknown;
__attribute__((used)) long long kopt_return_unknown() { return kopt_unknown; }
__attribute__((used)) long long kopt_return_zero() { return 0; }
__attribute__((used)) void kopt_abort() { kopt_fail("it aborts"); }
__attribute__((used)) void kopt_missing() { kopt_fail("it calls a function that kopt cannot record, or did not build"); }
__attribute__((used)) cudaError_t kopt_allocate(void** pointer, size_t size) { return cudaMallocAsync(pointer, size, 0); }
}
