// Saves the device memory that a launch can reach: its buffers, and the allocations that pointers in those lead to.
#pragma once
#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <string_view>
#include <unordered_map>

#include "driver.h"
#include "journal.h"
#include "symbols.h"

namespace kopt {

inline uint64_t word_at(const std::string& bytes, size_t offset) {
    uint64_t word = 0;
    memcpy(&word, bytes.data() + offset, std::min(sizeof word, bytes.size() - offset));
    return word;
}

// The files of one process, and the bytes that they may still take. Floats have an allowance of their own, so that
// they never crowd out the indices that a replay cannot do without.
class ContentFiles {
    Journal& journal_;
    size_t buffer_bytes_, left_[2], pool_divisor_;
    std::map<std::pair<size_t, size_t>, std::string> files_;  // By size and hash.

public:
    ContentFiles(Journal& journal, size_t buffer_bytes, size_t total_bytes, bool has_few_kernels)
        : journal_(journal), buffer_bytes_(buffer_bytes), left_{total_bytes, total_bytes}, pool_divisor_(has_few_kernels ? 4 : 32) {}

    // Always leaves room for later launches. In a pool, most of `reach` belongs to other buffers.
    size_t allowed(size_t reach, bool are_floats, bool is_pooled) const {
        size_t wanted = std::min(reach, buffer_bytes_), left = left_[are_floats];
        bool is_kept_whole = !is_pooled && reach <= std::min(buffer_bytes_, left / 2);
        return is_kept_whole ? reach : std::min(wanted, left / pool_divisor_ / 16 * 16);
    }

    // Adds `file` and `saved`. Equal contents share a file, and count only for the time that reading them took.
    Json with_contents(Json memory, const std::string& bytes, bool are_floats) {
        if (bytes.empty()) return memory;
        auto [entry, is_new] = files_.try_emplace({bytes.size(), std::hash<std::string_view>()(bytes)});
        left_[are_floats] -= std::min(left_[are_floats], is_new ? bytes.size() : bytes.size() / 8);
        if (is_new) entry->second = journal_.save(bytes);
        return entry->second.empty() ? memory : memory.text("file", entry->second).number("saved", bytes.size());
    }
};

class Snapshot {
    static constexpr size_t BYTES_BEFORE = 1 << 20, MOST_POINTEES = 4096;
    // Pairs of small integers look like addresses, and each costs a question to the driver.
    static constexpr size_t FIRST_MISSES = 4096, MOST_MISSES = 1 << 18;

    struct Reached {
        size_t size;
        uint64_t lowest_saved = UINT64_MAX;
    };

    ContentFiles& files_;
    CUstream stream_;
    bool can_read_;
    std::set<uint64_t> seen_;
    std::map<uint64_t, Reached> allocations_;  // By base.
    std::map<uint64_t, uint64_t> pending_;     // The lowest stored pointer into each allocation, by its base.
    std::vector<Json> buffers_, variables_;
    bool is_unfollowed_ = false;

public:
    Snapshot(ContentFiles& files, CUstream stream, bool can_read) : files_(files), stream_(stream), can_read_(can_read) {}

    CUstream stream() const { return stream_; }
    ContentFiles& files() const { return files_; }

    // Does nothing unless the word is a device address.
    void add_argument(uint64_t address, Items items) {
        auto home = seen_.insert(address).second ? find(address) : allocations_.end();
        if (home != allocations_.end()) buffers_.push_back(saved(address, home, items));
    }

    void add_variable(const std::string& symbol, CUdeviceptr address, size_t size) {
        std::string bytes = files_.allowed(size, false, false) == size ? read(address, size) : "";
        Json variable = Json().text("symbol", symbol).number("size", size).number("address", address);
        variables_.push_back(files_.with_contents(variable.number("has_pointer", scan(bytes, 0)), bytes, false));
    }

    // Follows the stored pointers, and adds all that was saved to a launch's event.
    void finish(Json& launch) {
        std::vector<Json> pointees;
        while (!pending_.empty() && pointees.size() < MOST_POINTEES) {
            auto [base, address] = *pending_.begin();
            pending_.erase(base);
            auto home = allocations_.find(base);
            if (address < home->second.lowest_saved) pointees.push_back(saved(address, home, Items::UNKNOWN));
        }
        launch.list("buffers", buffers_).list("variables", variables_).list("pointees", pointees);
        launch.number("is_unfollowed", is_unfollowed_ || !pending_.empty());
    }

    std::string read(CUdeviceptr address, size_t size) const {
        return size && can_read_ ? read_memory(address, size, stream_).value_or("") : "";
    }

private:
    using Home = std::map<uint64_t, Reached>::iterator;

    Home find(uint64_t address) {
        auto after = allocations_.upper_bound(address);
        if (after != allocations_.begin() && address - std::prev(after)->first < std::prev(after)->second.size) return --after;
        auto found = allocation_at(address);
        return found ? allocations_.try_emplace(found->base, Reached{found->size}).first : allocations_.end();
    }

    Json saved(uint64_t address, Home home, Items items) {
        uint64_t base = home->first, reach = base + home->second.size - address;
        bool are_floats = items == Items::FLOATS;
        home->second.lowest_saved = std::min(home->second.lowest_saved, address);
        Json buffer = Json().number("address", address).number("base", base).number("reach", reach);
        size_t lead = files_.allowed(std::min<size_t>(address - base, BYTES_BEFORE), are_floats, true);
        if (lead) buffer.object("before", files_.with_contents({}, read(address - lead, lead), are_floats));
        std::string bytes = read(address, files_.allowed(reach, are_floats, address != base));
        if (items == Items::UNKNOWN) scan(bytes, -address % 8);
        return files_.with_contents(buffer, bytes, are_floats);
    }

    // Whether any word is a device address.
    bool scan(const std::string& bytes, size_t first) {
        size_t misses = 0;
        bool has_pointer = false;
        for (size_t offset = first; offset + 8 <= bytes.size(); offset += 8) {
            uint64_t word;
            memcpy(&word, bytes.data() + offset, sizeof word);
            if (!(word >> 32) || word >> 48) continue;
            if (auto home = find(word); home != allocations_.end()) {
                has_pointer = true;
                if (word >= home->second.lowest_saved) continue;
                uint64_t& lowest = pending_.try_emplace(home->first, word).first->second;
                lowest = std::min(lowest, word);
            } else if (++misses > (has_pointer ? MOST_MISSES : FIRST_MISSES)) {
                is_unfollowed_ |= has_pointer;
                break;
            }
        }
        return has_pointer;
    }
};

}  // namespace kopt
