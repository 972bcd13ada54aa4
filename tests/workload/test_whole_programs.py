"""Programs as courses and blogs write them, with their sizes in `main` and no annotation."""

import pytest

from kopt_daemon.workload.binding import bind
from tests.workload.planned import FILL, built, prepared

on_device = pytest.mark.asyncio(loop_scope="module")

SAXPY = """
__global__ void saxpy(int n, const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    GUARD y[i] += 2 * x[i];
}
int main() {
    int n = 1000;
    float *x, *y;
    cudaMalloc(&x, n * sizeof(float));
    cudaMalloc(&y, n * sizeof(float));
    saxpy<<<(n + 255) / 256, 256>>>(n, x, y);
}
"""


@pytest.mark.parametrize(("guard", "warns"), [("", True), ("if (i <= n)", True), ("if (i < n)", False)])
def test_a_launch_that_overruns_its_allocation_gets_a_warning(guard, warns):
    assert [each.code for each in prepared(SAXPY.replace("GUARD", guard)).findings] == ["overrun"] * warns


def test_an_allocation_of_another_type_is_no_evidence_of_an_overrun():
    text = SAXPY.replace("GUARD", "if (i < n)").replace("n * sizeof(float)", "n / 4 * sizeof(float4)")
    assert not prepared(text).findings


@on_device
async def test_adding_the_missing_guard_is_not_wrong(compare):
    assert not (await compare(SAXPY.replace("GUARD", ""), ("y[i] +=", "if (i < n) y[i] +="))).rejected


@on_device
@pytest.mark.parametrize("turns", [2, 4])
async def test_later_turns_count_where_the_sizes_are_constants(compare, turns):
    program = f"""
__global__ void bump(float* a, int offset) {{ a[offset + blockIdx.x * 32 + threadIdx.x] += 1; }}
void run(float* a) {{ for (int i = 0; i < {turns}; ++i) bump<<<2, 32>>>(a, i * 300000); }}
"""
    assert (await compare(program, ("offset + ", ""))).verdict == "wrong"


def test_a_later_turn_counts_though_only_data_makes_it_store():
    program = """
__global__ void order(float* v, int j) { int i = threadIdx.x; if (v[i] > v[i ^ j] && !(i & j)) v[i] = v[i ^ j]; }
void run(float* v) { for (int j = 1; j < 64; j *= 2) order<<<1, 64>>>(v, j); }
"""
    assert [each.plan.turn for each in prepared(program).builds] == [0, 2]


@pytest.mark.parametrize(
    ("type", "value", "w", "h"), [("Size", "{96, 64}", "w", "h"), ("int2", "make_int2(96, 64)", "x", "y")]
)
def test_the_grid_and_the_kernel_read_the_same_struct(type, value, w, h):
    plan = built(f"""
struct Size {{ int w, h; }};
__global__ void paint(int* out, {type} p) {{
    int x = blockIdx.x * 32 + threadIdx.x;
    if (x < p.{w}) out[blockIdx.y * p.{w} + x] = p.{h};
}}
void run(int* out) {{ {type} p = {value}; paint<<<dim3((p.{w} + 31) / 32, p.{h}), 32>>>(out, p); }}
""").plan
    assert (plan.seen, plan.buffers[0].extent) == ({w: 96, h: 64}, f"{w} * {h}")


HOSTS = {
    "references": """void pick(int n, int& blocks, int& threads) { threads = 32; blocks = (n + 31) / threads; }
        void run(float* x, int n) { int b = 0, t = 0; pick(n, b, t); fill<<<b, t>>>(x, n); }""",
    "dim3 references": """void pick(int n, dim3& g, dim3& b) { b.x = 32; g = dim3((n + b.x - 1) / b.x); }
        void run(float* x, int n) { dim3 g, b; pick(n, g, b); fill<<<g, b>>>(x, n); }""",
    "read by reference": """void load(int& n);
        void run(float* x) { int n = 0; load(n); int b = (n + 31) / 32; fill<<<b, 32>>>(x, n); }""",
    "read by address": """void run(float* x) { int n = 0; scanf("%d", &n); fill<<<(n + 31) / 32, 32>>>(x, n); }""",
    "read from a stream": "void run(float* x) { int n = 0; std::cin >> n; fill<<<(n + 31) / 32, 32>>>(x, n); }",
    "read into a global": """int n = 0; void load() { scanf("%d", &n); }
        void run(float* x) { load(); fill<<<(n + 31) / 32, 32>>>(x, n); }""",
    "assigned from the command line": """int main(int argc, char** argv) {
        float* x; int n; n = atoi(argv[1]); int b = (n + 31) / 32; fill<<<b, 32>>>(x, n); }""",
    "class": """class Array {
        static constexpr int kBlock = 32;
        float* x_; int n_;
        int size() const { return n_; }
        void run() { fill<<<(size() + kBlock - 1) / kBlock, kBlock>>>(x_, n_); }
    };""",
}


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
def test_the_geometry_follows_the_size(host):
    geometry = bind(built(FILL + host), {"n": 100}).geometry
    assert (geometry.grid[0], geometry.block[0]) == (4, 32)


@on_device
@pytest.mark.parametrize("space", ["__device__", "__managed__"])
async def test_a_variable_that_the_host_reads_is_an_output(compare, space):
    program = f"""
{space} int changed;
__global__ void clip(float* x, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && x[i] > 0) {{ x[i] = 0; atomicAdd(&changed, 1); }}
}}
void run(float* x, int n, int* out) {{ clip<<<(n + 63) / 64, 64>>>(x, n); cudaMemcpyFromSymbol(out, changed, 4); }}
"""
    assert not (await compare(program, ("x[i] > 0", "0 < x[i]"))).rejected
    assert (await compare(program, ("atomicAdd(&changed, 1)", "atomicOr(&changed, 1)"))).verdict == "wrong"


def test_a_constant_table_stays_within_what_the_host_lists():
    plan = built("""
__constant__ int taps[2][2];
__global__ void weigh(int* x) { x[threadIdx.x] *= taps[threadIdx.x / 2][threadIdx.x % 2]; }
void run(int* x) { int h[2][2] = {{-1, 0}, {2, 1}}; cudaMemcpyToSymbol(taps, h, sizeof h); weigh<<<1, 4>>>(x); }
""").plan
    assert plan.buffers[-1].values.bounds == ("-1", "3")


def test_a_constant_takes_the_global_that_a_set_up_function_copies():
    plan = built("""
__constant__ int count;
int n = 100;
__global__ void clear(float* x) { if (threadIdx.x < count) x[threadIdx.x] = 1; }
void init() { cudaMemcpyToSymbol(count, &n, sizeof n); }
void run(float* x) { clear<<<1, 128>>>(x); }
""").plan
    assert plan.buffers[0].extent == "100"


def test_a_padded_volume_takes_the_hosts_formula():
    build = built("""
__global__ void lift(float* u, int nx, int ny, int nz) {
    int i = blockIdx.x * 32 + threadIdx.x + 1, j = blockIdx.y + 1, sx = nx + 2, sy = sx * (ny + 2);
    for (int k = 1; k <= nz && i <= nx; ++k) u[k * sy + j * sx + i] += u[(nz + 1) * sy + j * sx + i];
}
void run(int nx, int ny, int nz) {
    float* u;
    cudaMalloc(&u, size_t(nx + 2) * (ny + 2) * (nz + 2) * sizeof(float));
    lift<<<dim3((nx + 31) / 32, ny), 32>>>(u, nx, ny, nz);
}
""")
    assert bind(build, {"nx": 3, "ny": 4, "nz": 5}).buffers[0].count == 5 * 6 * 7


def test_bins_that_only_letters_reach_take_their_allocation():
    plan = built("""
__global__ void count(const char* text, int n, unsigned* bins) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && text[i] >= 'a' && text[i] <= 'z') atomicAdd(&bins[text[i] - 'a'], 1);
}
void run(const char* text, int n) { unsigned* b; cudaMalloc(&b, 26 * 4); count<<<(n + 63) / 64, 64>>>(text, n, b); }
""").plan
    assert [each.extent for each in plan.buffers] == ["n", "26"]


def test_a_stencil_of_constant_size_keeps_its_corners():
    plan = built("""
__global__ void relax(const float* u, float* v) {
    int x = threadIdx.x, y = threadIdx.y, i = y * 32 + x;
    if (x > 0 && x < 31 && y > 0 && y < 31) v[i] = u[i - 32] + u[i + 32];
}
void run() { float *u, *v; cudaMalloc(&u, 4096); cudaMalloc(&v, 4096); relax<<<1, dim3(32, 32)>>>(u, v); }
""").plan
    assert [each.extent for each in plan.buffers] == ["1024", "1024"]


@on_device
@pytest.mark.parametrize("pointer", ["in + 2", "&in[2]"])
async def test_a_pointer_may_start_inside_its_buffer(compare, pointer):
    program = f"""
__global__ void smooth(const float* in, float* out, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i - 2] + in[i + 2];
}}
void run(const float* in, float* out, int n) {{ smooth<<<(n + 63) / 64, 64>>>({pointer}, out, n); }}
"""
    assert built(f"// kopt: arg in[n + 4]; out[n]{program}").plan.buffers[0].lead == "2"
    assert not (await compare(program, ("in[i - 2] + in[i + 2]", "in[i + 2] + in[i - 2]"))).rejected
    assert (await compare(program, ("in[i - 2]", "in[max(i - 2, 0)]"))).verdict == "wrong"


MISTAKES = {
    "the launch's third argument": """__global__ void k(float* x) {
        extern __shared__ float s[]; s[threadIdx.x] = x[0]; __syncthreads(); x[threadIdx.x] = s[31 - threadIdx.x]; }
        void run(float* x) { k<<<1, 32>>>(x); }""",
    "Use a smaller block": FILL + "void run(float* x, int n) { fill<<<1, dim3(64, 64)>>>(x, n); }",
    "mark it `__device__`": "float sq(float x) { return x * x; }\n__global__ void k(float* x) { *x = sq(*x); }",
    "line of its own": "// kopt: launch <<<1, 32>>>; shapes n=4" + FILL,
}


@pytest.mark.parametrize(("advice", "program"), MISTAKES.items(), ids=MISTAKES)
def test_a_beginners_mistake_gets_advice_that_helps(advice, program):
    assert advice in prepared(program).reason


MASKED = """__global__ void masked(int n, float* x, TYPE key, const TYPE* mask, float scale) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && mask[i] == key) x[i] *= scale;
}
void run(int n, float* x, TYPE key, const TYPE* mask, float scale) {
    masked<<<(n + 63) / 64, 64>>>(n, x, key, mask, scale);
}
"""


def test_a_store_behind_an_integer_key_has_an_extent():
    assert [each.extent for each in built(MASKED.replace("TYPE", "int")).plan.buffers] == ["n", "n"]


@on_device
async def test_a_store_behind_a_float_key_is_verified(compare):
    text = MASKED.replace("TYPE", "float")
    assert not (await compare(text, ("x[i] *= scale", "x[i] = scale * x[i]"))).rejected
    assert (await compare(text, ("mask[i] == key", "mask[i] >= key"))).verdict == "wrong"
