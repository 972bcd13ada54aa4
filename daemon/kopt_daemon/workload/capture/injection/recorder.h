// Chooses which launches to record, and records their arguments, buffers and variables.
#pragma once
#include <cstdint>
#include <map>
#include <unordered_map>

#include "driver.h"
#include "journal.h"
#include "symbols.h"

namespace kopt {

struct Launch {
    CUfunction handle;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void **arguments, **extra;
    const char* needs;  // What it takes beyond a plain launch, if anything.
    const char* symbol;
    uint32_t id;
    unsigned cluster[3];  // Zeros unless the launch gives them.
};

inline Launch configured_launch(const CUlaunchConfig& config, CUfunction handle, void** arguments, void** extra) {
    Launch launch = {handle, {config.gridDimX, config.gridDimY, config.gridDimZ},
                     {config.blockDimX, config.blockDimY, config.blockDimZ},
                     config.sharedMemBytes, config.hStream, arguments, extra, ""};
    for (auto each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
        auto cluster = each->value.clusterDim;
        if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && each->value.cooperative) launch.needs = "cooperative";
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && cluster.x * cluster.y * cluster.z > 1) {
            launch.cluster[0] = cluster.x, launch.cluster[1] = cluster.y, launch.cluster[2] = cluster.z;
            if (!*launch.needs) launch.needs = "cluster";
        }
    }
    return launch;
}

struct Limits {
    size_t buffer_bytes, float_bytes, total_bytes;
    std::vector<std::string> only, skipped;
};

inline std::string setting(const char* name) {
    const char* value = getenv(name);
    return value ? value : "";
}

inline size_t size_setting(const char* name) { return strtoull(setting(name).c_str(), nullptr, 10); }

inline std::vector<std::string> list_setting(const char* name) {
    std::vector<std::string> lines;
    std::string text = setting(name);
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find('\n', start), text.size());
        lines.push_back(text.substr(start, end - start));
    }
    return lines;
}

inline Limits limits_from_environment() {
    return {size_setting("KOPT_CAPTURE_BUFFER_BYTES"), size_setting("KOPT_CAPTURE_FLOAT_BYTES"),
            size_setting("KOPT_CAPTURE_TOTAL_BYTES"), list_setting("KOPT_CAPTURE_ONLY"), list_setting("KOPT_CAPTURE_SKIPPED")};
}

class Recorder {
    // A kernel's first few distinct launches are recorded, and after those only ones with twice the threads.
    static constexpr size_t FIRST_LAUNCHES = 4, MOST_LAUNCHES = 12;

    struct Recorded {
        uint32_t id;
        size_t repeats;
    };
    struct Kernel {
        std::string declaration;
        bool is_wanted = false;
        std::vector<Parameter> parameters;
        std::map<std::string, Recorded> launches;
        double most_threads = 0;
    };

    Journal& journal_;
    Limits limits_;
    size_t saved_bytes_ = 0;
    std::unordered_map<std::string, Kernel> kernels_;
    std::vector<Cubin> cubins_;
    std::set<uint32_t> recorded_ids_;
    // CUPTI may call back while a launch is being recorded, so what those calls touch has a lock of its own.
    std::mutex launch_lock_, side_lock_;

public:
    Recorder(Journal& journal, Limits limits) : journal_(journal), limits_(std::move(limits)) {}

    void loaded(Cubin cubin) {
        std::lock_guard guard(side_lock_);
        if (!cubin.variables.empty()) cubins_.push_back(std::move(cubin));
    }

    void launching(const Launch& launch) {
        std::lock_guard guard(launch_lock_);
        Kernel& kernel = kernel_of(launch);
        if (!kernel.is_wanted) return;
        std::vector<std::string> arguments = argument_bytes(launch, kernel);
        std::string key = likeness(launch, arguments);
        if (auto known = kernel.launches.find(key); known != kernel.launches.end()) {
            // At each doubling, so that a program which is killed still leaves a fair count.
            if (size_t repeats = ++known->second.repeats; !(repeats & (repeats - 1))) write_repeats(known->second);
            return;
        }
        double threads = 1;
        for (int axis = 0; axis < 3; ++axis) threads *= (double)launch.grid[axis] * launch.block[axis];
        if (kernel.launches.size() >= (threads >= 2 * kernel.most_threads ? MOST_LAUNCHES : FIRST_LAUNCHES)) return;
        kernel.most_threads = std::max(kernel.most_threads, threads);
        kernel.launches[key] = {launch.id, 1};
        record(launch, kernel, arguments);
        std::lock_guard side_guard(side_lock_);
        recorded_ids_.insert(launch.id);
    }

    bool has_recorded(uint32_t id) {
        std::lock_guard guard(side_lock_);
        return recorded_ids_.count(id);
    }

    void finish() {
        std::lock_guard guard(launch_lock_);
        for (auto& [symbol, kernel] : kernels_) {
            for (auto& [key, recorded] : kernel.launches) write_repeats(recorded);
        }
    }

    // Equal for launches that differ only in addresses, or in structs, whose padding holds anything.
    static std::string likeness(const Launch& launch, const std::vector<std::string>& arguments) {
        std::string key((const char*)launch.grid, sizeof launch.grid);
        key.append((const char*)launch.block, sizeof launch.block) += std::to_string(launch.shared_bytes);
        key.append((const char*)launch.cluster, sizeof launch.cluster) += launch.needs;
        for (const std::string& bytes : arguments) {
            if (bytes.size() <= 8) key += word_at(bytes, 0) >> 32 ? "*" : bytes;
        }
        return key;
    }

private:
    void write_repeats(const Recorded& recorded) {
        journal_.write("repeats", Json().number("id", recorded.id).number("count", recorded.repeats));
    }

    Kernel& kernel_of(const Launch& launch) {
        auto [entry, is_new] = kernels_.try_emplace(launch.symbol);
        Kernel& kernel = entry->second;
        if (!is_new) return kernel;
        kernel.declaration = demangled(launch.symbol);
        std::string name = kernel.declaration.substr(kernel.declaration.rfind("void ", 0) ? 0 : 5);
        auto holds = [&](const std::string& part) { return name.find(part) != name.npos; };
        auto starts = [&](const std::string& prefix) {
            return prefix[0] == '*' ? holds(prefix.substr(1)) : name.rfind(prefix, 0) == 0;
        };
        kernel.is_wanted = limits_.only.empty() ? std::none_of(limits_.skipped.begin(), limits_.skipped.end(), starts)
                                                : std::any_of(limits_.only.begin(), limits_.only.end(), holds);
        if (kernel.is_wanted) kernel.parameters = parameters_of(launch.handle);
        return kernel;
    }

    static std::vector<std::string> argument_bytes(const Launch& launch, const Kernel& kernel) {
        const char* packed = nullptr;
        for (void** option = launch.extra; option && option[0] != CU_LAUNCH_PARAM_END; option += 2) {
            if (option[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = (const char*)option[1];
        }
        std::vector<std::string> arguments;
        if (!launch.arguments && !packed) return arguments;
        for (auto [offset, size] : kernel.parameters) {
            arguments.emplace_back(packed ? packed + offset : (const char*)launch.arguments[arguments.size()], size);
        }
        return arguments;
    }

    static uint64_t word_at(const std::string& bytes, size_t offset) {
        uint64_t word = 0;
        memcpy(&word, bytes.data() + offset, std::min(sizeof word, bytes.size() - offset));
        return word;
    }

    void record(const Launch& launch, const Kernel& kernel, const std::vector<std::string>& arguments) {
        RelaxedCapture relaxed;
        bool in_graph = is_building_graph(launch.stream);
        std::vector<Json> values, buffers;
        std::set<uint64_t> seen;
        for (size_t index = 0; index < arguments.size(); ++index) {
            values.push_back(Json().hex("hex", arguments[index]));
            for (size_t offset = 0; offset + 8 <= arguments[index].size(); offset += 8) {
                uint64_t address = word_at(arguments[index], offset);
                auto home = seen.insert(address).second ? allocation_at(address) : std::nullopt;
                if (!home) continue;
                size_t reach = home->base + home->size - address;
                bool are_floats = points_to_floats(kernel.declaration, index, arguments.size());
                size_t wanted = std::min(reach, are_floats ? limits_.float_bytes : limits_.buffer_bytes);
                Json buffer = Json().number("address", address).number("base", home->base).number("reach", reach);
                buffers.push_back(in_graph ? buffer : with_contents(buffer, read(address, wanted, launch.stream)));
            }
        }
        Json geometry;
        geometry.triple("grid", launch.grid).triple("block", launch.block).number("shared_bytes", launch.shared_bytes);
        Json attributes = Json().number("cooperative", std::string(launch.needs) == "cooperative");
        if (launch.cluster[0]) attributes.triple("cluster", launch.cluster);
        geometry.object("attributes", attributes);
        Json event = Json().number("id", launch.id).text("symbol", launch.symbol).object("geometry", geometry);
        event.text("needs", launch.needs).number("in_graph", in_graph).list("arguments", values);
        event.list("buffers", buffers).list("variables", in_graph ? std::vector<Json>() : variables(launch));
        journal_.write("launch", event);
    }

    std::vector<Json> variables(const Launch& launch) {
        std::vector<Json> found;
        std::set<std::string> names = variable_names(launch.symbol);
        CUmodule module;
        if (names.empty() || !DRIVER(cuFuncGetModule, &module, function_of(launch.handle))) return found;
        for (const std::string& name : names) {
            CUdeviceptr address;
            size_t size;
            if (!DRIVER(cuModuleGetGlobal, &address, &size, module, name.c_str())) continue;
            std::string bytes = read(address, size <= limits_.float_bytes ? size : 0, launch.stream);
            Json variable = Json().text("symbol", name).number("size", size).number("has_pointer", has_pointer(bytes));
            found.push_back(with_contents(variable, bytes));
        }
        return found;
    }

    // A module that is not loaded yet has none: the host cannot have written to its variables.
    std::set<std::string> variable_names(const std::string& symbol) {
        std::lock_guard guard(side_lock_);
        std::set<std::string> names;
        for (const Cubin& cubin : cubins_) {
            if (cubin.functions.count(symbol)) names.insert(cubin.variables.begin(), cubin.variables.end());
        }
        return names;
    }

    static bool has_pointer(const std::string& bytes) {
        for (size_t offset = 0; offset + 8 <= bytes.size(); offset += 8) {
            uint64_t word = word_at(bytes, offset);
            if (word >> 32 && !(word >> 48) && allocation_at(word)) return true;
        }
        return false;
    }

    std::string read(CUdeviceptr address, size_t size, CUstream stream) {
        if (!size || saved_bytes_ + size > limits_.total_bytes) return "";
        saved_bytes_ += size;
        return read_memory(address, size, stream).value_or("");
    }

    Json with_contents(Json memory, const std::string& bytes) {
        std::string file = bytes.empty() ? "" : journal_.save(bytes);
        return file.empty() ? memory : memory.text("file", file).number("saved", bytes.size());
    }
};

}  // namespace kopt
