// What a generated launcher calls. It is compiled with the kernel's slice, and its PTX is evaluated without a GPU.
struct __half;
struct __nv_bfloat16;

namespace kopt {

template <class T> T&& made();
template <class T> struct Bare { typedef T type; };
template <class T> struct Bare<const T> : Bare<T> {};
template <class T> struct Bare<volatile T> : Bare<T> {};
template <class T> struct Bare<const volatile T> : Bare<T> {};
template <class T> struct Bare<T* __restrict__> { typedef T* type; };

// A type as `lanes` numbers of one kind: 'f'loat, 'b'float, 'i'nteger, 'u'nsigned, 't'ruth, 'e'num or none.
template <char Kind, int Lanes> struct Made { static constexpr int kind = Kind, lanes = Lanes; };
template <class T> struct Number : Made<__is_enum(T) ? 'e' : 0, 1> {};
template <> struct Number<bool> : Made<'t', 1> {};
template <> struct Number<char> : Made<'i', 1> {};
template <> struct Number<signed char> : Made<'i', 1> {};
template <> struct Number<short> : Made<'i', 1> {};
template <> struct Number<int> : Made<'i', 1> {};
template <> struct Number<long> : Made<'i', 1> {};
template <> struct Number<long long> : Made<'i', 1> {};
template <> struct Number<unsigned char> : Made<'u', 1> {};
template <> struct Number<unsigned short> : Made<'u', 1> {};
template <> struct Number<unsigned> : Made<'u', 1> {};
template <> struct Number<unsigned long> : Made<'u', 1> {};
template <> struct Number<unsigned long long> : Made<'u', 1> {};
template <> struct Number<float> : Made<'f', 1> {};
template <> struct Number<double> : Made<'f', 1> {};
template <> struct Number<__half> : Made<'f', 1> {};
template <> struct Number<__nv_bfloat16> : Made<'b', 1> {};

template <class T, class = void> struct Lanes : Number<T> {};
template <class T>
struct Lanes<T, decltype(void(made<T>().x))>
    : Made<Number<decltype(T::x)>::kind, sizeof(T) / sizeof(decltype(T::x))> {};
template <class T, size_t N> struct Lanes<T[N], void> : Made<Lanes<T>::kind, N * Lanes<T>::lanes> {};

template <class T, class = void> struct Layout { static constexpr size_t size = 0, alignment = 0; };
template <class T> struct Layout<T, decltype(void(sizeof(T)))> {
    static constexpr size_t size = sizeof(T), alignment = alignof(T);
};

template <class T> struct Pointee { typedef T type; static constexpr int depth = 0; };
template <class T> struct Pointee<T*> {
    typedef Pointee<typename Bare<T>::type> Inner;
    typedef typename Inner::type type;
    static constexpr int depth = 1 + Inner::depth;
};

template <class T> struct Unarrayed : Bare<T> {};
template <class T, size_t N> struct Unarrayed<T[N]> : Unarrayed<T> {};

template <int I, class... P> struct Nth;
template <class First, class... P> struct Nth<0, First, P...> { typedef First type; };
template <int I, class First, class... P> struct Nth<I, First, P...> : Nth<I - 1, P...> {};
template <int I, class F> struct Parameter;
template <int I, class... P> struct Parameter<I, void (*)(P...)> : Nth<I, P...> {};

template <int I, class F> using ParameterType = typename Parameter<I, F>::type;
template <class T> using PointeeType = typename Pointee<T>::type;

// The type of a packed accessor's sizes, and of its strides.
template <class T, class Index = decltype(made<T>().size(0))>
using AccessorIndices = Index[(sizeof(T) - sizeof(void*)) / sizeof(Index) / 2];

template <class T> __device__ __forceinline__ void store_type(long long*& out, size_t offset = 0) {
    typedef Pointee<typename Bare<T>::type> Target;
    typedef typename Target::type Item;
    *out++ = Target::depth;
    *out++ = Lanes<Item>::kind;
    *out++ = Lanes<Item>::lanes;
    *out++ = Layout<Item>::size;
    *out++ = Layout<Item>::alignment;
    *out++ = offset;
    typedef Pointee<typename Unarrayed<typename Bare<T>::type>::type> Inner;
    typedef typename Unarrayed<typename Inner::type>::type Last;
    *out++ = Inner::depth << 16 | Number<Last>::kind << 8 | (Number<Last>::kind ? Layout<Last>::size : 0);
}

__device__ __forceinline__ void store_geometry(long long*& out, dim3 grid, dim3 block, long long shared_bytes) {
    *out++ = grid.x, *out++ = grid.y, *out++ = grid.z;
    *out++ = block.x, *out++ = block.y, *out++ = block.z;
    *out++ = shared_bytes;
}

template <class T> __device__ __forceinline__ void store_result(long long*& out, T value) {
    constexpr bool real = Number<T>::kind == 'f' || Number<T>::kind == 'b';
    *out++ = real;
    if constexpr (real) {
        *out++ = __double_as_longlong(sizeof(T) == sizeof(double) ? (double)value : (double)(float)value);
    } else {
        *out++ = (long long)value;
    }
}

// Stands for a number that the recorder gives instead. The compiler cannot take it for a constant.
template <int Place, int Offset, class... Inputs> __device__ long long recorded(long long* out, Inputs...) { return (long long)out; }

template <class A, class B> __device__ constexpr auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> __device__ constexpr auto max(A a, B b) { return a < b ? b : a; }
template <class A, class B> __device__ constexpr auto ceil_div(A a, B b) { return (a + b - 1) / b; }

// The device's double-precision functions can be one unit off where the host's are exact, as in log2(8.0).
template <int = 0> __device__ double snapped(double v) { return fabs(v - rint(v)) <= 4e-16 * fabs(rint(v)) ? rint(v) : v; }
template <int = 0> __device__ double log2(double v) { return snapped(::log2(v)); }
template <int = 0> __device__ double log10(double v) { return snapped(::log10(v)); }
template <int = 0> __device__ double pow(double base, double exponent) { return snapped(::pow(base, exponent)); }

}  // namespace kopt
