// Only a run shows this program's table, its letters, and which kernel the pointer holds.
#include <cstdio>
#include <cstdlib>
#include <vector>

__constant__ int bin_of[26];
__device__ int first_letter = 'a';

__global__ void count(const char* text, int* bins, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(&bins[bin_of[text[i] - first_letter]], 1);
}

template <int STEP> __global__ void advance(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += STEP;
}

__global__ void link_up(int* next, int n) { next[threadIdx.x] = (threadIdx.x + 1) % n; }

__global__ void walk(const int* next, int* hops) {
    int steps = 0;
    for (int at = next[threadIdx.x]; at != 0; at = next[at]) ++steps;
    hops[threadIdx.x] = steps;
}

struct Stage {
    void (*kernel)(float*, int);
    int threads;
};

int main(int argc, char** argv) {
    if (argc != 2) return puts("usage: letters SIZE"), 1;
    int n = atoi(argv[1]), table[26], *bins, *next, *hops;
    std::vector<char> letters(n);
    for (int i = 0; i < n; ++i) letters[i] = 'a' + i * 7 % 26;
    for (int i = 0; i < 26; ++i) table[i] = i / LETTERS_A_BIN;
    char* text;
    float* x;
    cudaMalloc(&text, n), cudaMalloc(&bins, 26 * sizeof(int)), cudaMalloc(&x, n * sizeof(float));
    cudaMalloc(&next, 32 * sizeof(int)), cudaMalloc(&hops, 32 * sizeof(int));
    cudaMemcpy(text, letters.data(), n, cudaMemcpyHostToDevice);
    cudaMemcpyToSymbol(bin_of, table, sizeof table);
    cudaMemset(bins, 0, 26 * sizeof(int)), cudaMemset(next, 0, 32 * sizeof(int));
    count<<<(n + 127) / 128, 128>>>(text, bins, n);
    std::vector<Stage> stages;
    stages.push_back({advance<3>, 64});
    for (Stage& stage : stages) stage.kernel<<<(n + stage.threads - 1) / stage.threads, stage.threads>>>(x, n);
    link_up<<<1, 32>>>(next, 32);
    walk<<<1, 32>>>(next, hops);
    return cudaDeviceSynchronize();
}
