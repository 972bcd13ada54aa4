// Chooses which launches to record, and records their arguments and the memory that they can reach.
#pragma once
#include <cstdint>
#include <map>
#include <unordered_map>

#include "driver.h"
#include "durations.h"
#include "journal.h"
#include "snapshot.h"
#include "symbols.h"
#include "textures.h"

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
    size_t buffer_bytes, total_bytes;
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
    return {size_setting("KOPT_CAPTURE_BUFFER_BYTES"), size_setting("KOPT_CAPTURE_TOTAL_BYTES"),
            list_setting("KOPT_CAPTURE_ONLY"), list_setting("KOPT_CAPTURE_SKIPPED")};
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
        std::map<std::string, Recorded*> latest;  // By geometry.
        double most_threads = 0;
    };

    Journal& journal_;
    Limits limits_;
    ContentFiles files_;
    uint32_t last_id_ = 0;
    std::unordered_map<std::string, Kernel> kernels_;
    std::vector<Cubin> cubins_;
    // CUPTI may call back while a launch is being recorded, so what those calls touch has a lock of its own.
    std::mutex launch_lock_, side_lock_;

public:
    Durations durations;
    Textures textures;

    Recorder(Journal& journal, const Limits& limits)
        : journal_(journal), limits_(limits),
          files_(journal, limits.buffer_bytes, limits.total_bytes, !limits.only.empty()) {}

    void loaded(Cubin cubin) {
        std::lock_guard guard(side_lock_);
        if (!cubin.variables.empty()) cubins_.push_back(std::move(cubin));
    }

    // A launch that is only being added to a graph is passed over, since the graph's launch brings it again.
    // `has_run` says that the graph has been launched already, so that memory is as that leaves it.
    void launching(const Launch& launch, bool has_run = false) {
        std::lock_guard guard(launch_lock_);
        Kernel& kernel = kernel_of(launch);
        if (!kernel.is_wanted) return;
        std::optional<bool> is_building = is_building_graph(launch.stream);
        if (is_building.value_or(false)) return;
        std::vector<std::string> arguments = argument_bytes(launch.arguments, launch.extra, kernel.parameters);
        std::string key = likeness(launch, arguments), geometry = likeness(launch, {});
        size_t blocks = (size_t)launch.grid[0] * launch.grid[1] * launch.grid[2];
        double threads = (double)blocks * launch.block[0] * launch.block[1] * launch.block[2];
        bool has_room = kernel.launches.size() < (threads >= 2 * kernel.most_threads ? MOST_LAUNCHES : FIRST_LAUNCHES);
        Recorded* alike;
        if (has_room || kernel.launches.count(key)) {
            alike = &kernel.launches[key];
        } else if (auto latest = kernel.latest.find(geometry); latest != kernel.latest.end()) {
            alike = latest->second;  // As for the later steps of a loop that passes its counter.
        } else {
            return;
        }
        size_t repeats = ++alike->repeats;
        if (repeats == 1) alike->id = ++last_id_;
        durations.expect(launch.id, launch.symbol, blocks, alike->id);
        if (repeats == 1) {
            kernel.most_threads = std::max(kernel.most_threads, threads);
            kernel.latest[geometry] = alike;
            record(launch, alike->id, kernel, arguments, is_building.has_value(), has_run);
        } else if (!(repeats & (repeats - 1))) {
            write_repeats(*alike);  // At each doubling, so that a program which is killed still leaves a fair count.
        }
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

    void record(const Launch& launch, uint32_t id, const Kernel& kernel, const std::vector<std::string>& arguments,
                bool can_read, bool has_run) {
        RelaxedCapture relaxed;
        Snapshot snapshot(files_, launch.stream, can_read);
        std::vector<Json> values;
        std::set<uint64_t> words;
        for (size_t index = 0; index < arguments.size(); ++index) {
            values.push_back(Json().hex("hex", arguments[index]));
            Items items = items_of_parameter(kernel.declaration, index, arguments.size());
            for (size_t offset = 0; offset + 8 <= arguments[index].size(); offset += 8) {
                snapshot.add_argument(word_at(arguments[index], offset), items);
                words.insert(word_at(arguments[index], offset));
            }
        }
        if (can_read) add_variables(launch, snapshot);
        Json geometry;
        geometry.triple("grid", launch.grid).triple("block", launch.block).number("shared_bytes", launch.shared_bytes);
        Json attributes = Json().number("cooperative", std::string(launch.needs) == "cooperative");
        if (launch.cluster[0]) attributes.triple("cluster", launch.cluster);
        geometry.object("attributes", attributes);
        Json event = Json().number("id", id).text("symbol", launch.symbol).object("geometry", geometry);
        event.text("needs", launch.needs).number("in_graph", !can_read).number("after_graph", has_run);
        event.list("arguments", values).list("textures", can_read ? textures.among(words, snapshot) : std::vector<Json>());
        snapshot.finish(event);
        journal_.write("launch", event);
    }

    void add_variables(const Launch& launch, Snapshot& snapshot) {
        std::set<std::string> names = variable_names(launch.symbol);
        CUmodule module;
        if (names.empty() || !DRIVER(cuFuncGetModule, &module, function_of(launch.handle))) return;
        for (const std::string& name : names) {
            CUdeviceptr address;
            size_t size;
            if (DRIVER(cuModuleGetGlobal, &address, &size, module, name.c_str())) snapshot.add_variable(name, address, size);
        }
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
};

}  // namespace kopt
