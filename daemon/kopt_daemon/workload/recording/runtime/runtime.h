// The part of the CUDA runtime that knows kernels and the card. It is linked in place of libcudart, together with one
// file that defines `on_launch` and the calls for memory and streams.
#pragma once
#include <cuda_runtime_api.h>

#include <map>
#include <string>
#include <vector>

namespace kopt {

struct RegisteredKernel {
    std::string symbol;
    void** module = nullptr;
    std::vector<size_t> parameters;  // Their sizes.
    cudaFuncAttributes attributes = {};
};

struct RegisteredVariable {
    std::string symbol;
    void** module;
    size_t size;
    bool is_constant;
    void* storage = nullptr;  // A managed variable has it from the start.
};

struct KernelLaunch {
    const RegisteredKernel& kernel;
    const cudaLaunchConfig_t& config;
    void** arguments;
};

cudaError_t on_launch(const KernelLaunch& launch);

const cudaDeviceProp& card();
// By the address of the host's function.
std::map<const void*, RegisteredKernel>& kernels();
// Null for an address that is no kernel's.
RegisteredKernel* kernel_at(const void* function);
// By the address of the host's copy.
std::map<const void*, RegisteredVariable>& variables();

}  // namespace kopt
