// The kernel nodes of each executable graph, copied when it is made: the graph itself may be gone by its launch.
#pragma once
#include <map>
#include <memory>
#include <mutex>

#include "driver.h"

namespace kopt {

struct KernelNode {
    CUfunction handle;
    std::string symbol;
    CUlaunchConfig config;
    std::vector<CUlaunchAttribute> attributes;
    std::vector<std::string> arguments;
    bool is_first;  // No other node runs before it.
};

class Graphs {
public:
    using Nodes = std::shared_ptr<const std::vector<KernelNode>>;

    void instantiated(CUgraphExec executable, CUgraph graph) {
        auto nodes = std::make_shared<std::vector<KernelNode>>();
        collect(graph, true, *nodes);
        std::lock_guard guard(lock_);
        nodes_[executable] = nodes;
    }

    void destroyed(CUgraphExec executable) {
        std::lock_guard guard(lock_);
        nodes_.erase(executable);
    }

    Nodes nodes_of(CUgraphExec executable) {
        std::lock_guard guard(lock_);
        auto found = nodes_.find(executable);
        return found == nodes_.end() ? std::make_shared<const std::vector<KernelNode>>() : found->second;
    }

private:
    std::map<CUgraphExec, Nodes> nodes_;
    std::mutex lock_;

    static void collect(CUgraph graph, bool is_first, std::vector<KernelNode>& found) {
        size_t count = 0;
        if (!DRIVER(cuGraphGetNodes, graph, nullptr, &count) || !count) return;
        std::vector<CUgraphNode> nodes(count);
        if (!DRIVER(cuGraphGetNodes, graph, nodes.data(), &count)) return;
        for (CUgraphNode node : nodes) {
            CUgraphNodeType type;
            CUgraph child;
            size_t earlier = 0;
            if (!DRIVER(cuGraphNodeGetType, node, &type)) continue;
            bool is_root = is_first && DRIVER(cuGraphNodeGetDependencies, node, nullptr, nullptr, &earlier) && !earlier;
            if (type == CU_GRAPH_NODE_TYPE_GRAPH && DRIVER(cuGraphChildGraphNodeGetGraph, node, &child)) {
                collect(child, is_root, found);
            } else if (auto kernel = type == CU_GRAPH_NODE_TYPE_KERNEL ? copied(node, is_root) : std::nullopt) {
                found.push_back(std::move(*kernel));
            }
        }
    }

    static std::optional<KernelNode> copied(CUgraphNode node, bool is_first) {
        CUDA_KERNEL_NODE_PARAMS call{};
        if (!DRIVER(cuGraphKernelNodeGetParams, node, &call)) return {};
        CUfunction handle = call.func ? call.func : (CUfunction)call.kern;
        const char* symbol = name_of(handle);
        if (!symbol) return {};
        CUlaunchConfig config{call.gridDimX,  call.gridDimY,  call.gridDimZ,      call.blockDimX,
                              call.blockDimY, call.blockDimZ, call.sharedMemBytes};
        std::vector<CUlaunchAttribute> attributes;
        for (auto id : {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}) {
            CUlaunchAttribute attribute{id};
            if (DRIVER(cuGraphKernelNodeGetAttribute, node, id, &attribute.value)) attributes.push_back(attribute);
        }
        auto arguments = argument_bytes(call.kernelParams, call.extra, parameters_of(handle));
        return KernelNode{handle, symbol, config, attributes, arguments, is_first};
    }
};

}  // namespace kopt
