"""The editor asks for a plan on every save, so host code in any state must be survived."""

from contextlib import suppress

from hypothesis import example, given, settings
from hypothesis import strategies as st

from kopt_daemon.core.device import CPU
from kopt_daemon.core.source import Source
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.declarations.signature import read_signature
from kopt_daemon.source.host.cut import Cut, OpenConstantError
from kopt_daemon.source.host.values import SYMBOL
from kopt_daemon.source.launches.calls import call_sites
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.launches.routes import UnplannedError, find_routes
from kopt_daemon.source.launches.sites import find_launch_sites
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.workload.recording.launcher_call import CutLaunch, launcher_program

KERNEL = "struct P { int n; };\ntemplate <class T> __global__ void k(T* x, int n, float a, P p) {}\n"
HOST = tokens("""
const int G = 4, H = G * 2;
template <class T, int S = 2> void run(T* x, int n, dim3 b = 32) {
    using U = T; typedef int I; assert(n % S == 0 && x);
    if (!x || n != n) { return; } else n += 1;
    I t = 1, u{2}; while (t < n) t <<= 1; for (u = 0; u < 3; ++u) {} do { t--; } while (0);
    dim3 g(n / H); g.y = std::min<int>(t, sizeof(*x)); P p = {n};
    cudaMemset(x, 0, n * sizeof(x[0])); cudaDeviceGetAttribute(&t, cudaDevAttrWarpSize, 0);
    switch (u) { case 3: AT_DISPATCH_X(1, [&](int w) { k<U><<<g, b, w>>>((U*)x, n, 1.f, p); }); default: break; }
}
struct A { int m = 3; void go(float* d) { cudaMalloc((void**)&d, m); run(d, m); } };
""")
PLACES = st.integers(0, len(HOST) - 1)


def entries(words):
    source = Source(path="/nowhere/k.cu", text=KERNEL + " ".join(words))
    kernel = find_kernels(source)[0]
    annotations = read_annotations(source, kernel)
    for route in find_routes(source, kernel, find_launch_sites(source, kernel), annotations):
        with suppress(UnplannedError):
            launch = route.follow(annotations, CPU)
            yield PlanDraft(
                launch, read_signature(route.unit, kernel, launch.instance, ()), annotations, (), None
            ).entry()[1]


def test_the_intact_code_gives_a_launcher():
    assert len(list(entries(HOST))) == 1


@settings(deadline=None, max_examples=200)
@given(st.dictionaries(PLACES, st.sampled_from(["", *sorted(set(HOST))]), max_size=4))
@example({41: ""})
def test_damaged_code_gives_a_closed_launcher_or_a_reason(damage):
    for entry in entries(damage.get(index, word) for index, word in enumerate(HOST)):
        assert not SYMBOL.search(entry) and "= None" not in entry


CALLED = tokens("""
__global__ void other(float*, int, float, P = {});
template <class K, class... A> void go(K f, dim3 g, A... a) { (*f)<<<g, 32>>>(a...); }
template <int S> void run(float* x, int n, Tensor& t) {
    P p; p.n = t.size(0); void (*all[])(float*, int, float, P) = {k<float>, other};
    auto f = [&](auto w) { constexpr int W = S * w.value; if (n > W) go(all[W], dim3(n / W), x + 1, n, 1.f, p); };
    for (auto g : {k<float>}) g<<<1, 1>>>(x, n, 2, p);
    f(Int<2>{}); go(::k<float>, n, t.data_ptr<float>(), n, 0, p);
}
void top(Tensor& t) { run<2>(0, 1, t); }
""")


def programs(words):
    source = Source(path="/nowhere/k.cu", text=KERNEL + " ".join(words))
    kernel = find_kernels(source)[0]
    for route in find_routes(source, kernel, call_sites(source, kernel), read_annotations(source, kernel)):
        with suppress(OpenConstantError):
            cut = CutLaunch((), Cut(route.scope(CPU).walks[0], route.site.holders).text)
            yield launcher_program(route.unit, kernel.name, [cut]).text


def test_the_intact_calls_are_cut_out():
    assert len(set(programs(CALLED))) == 3


@settings(deadline=None, max_examples=60)
@given(st.dictionaries(st.integers(0, len(CALLED) - 1), st.sampled_from(["", *sorted(set(CALLED))]), max_size=4))
def test_damaged_calls_are_cut_out_for_the_compiler_to_judge(damage):
    for text in programs(damage.get(index, word) for index, word in enumerate(CALLED)):
        assert not SYMBOL.search(text)
