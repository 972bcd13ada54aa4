// How long the launches take that each recorded one stands for. Their times arrive later, and on another thread.
#pragma once
#include <cstdint>
#include <map>
#include <set>

#include "journal.h"

namespace kopt {

class Durations {
    static constexpr size_t MOST_WAITING = 1 << 20;

    struct Total {
        size_t launches = 0, first = 0, later = 0;
    };
    using Key = std::pair<uint32_t, size_t>;  // The call's correlation id, which a graph's kernels share, and a hash.

    std::multimap<Key, uint32_t> waiting_;
    std::map<uint32_t, Total> totals_;
    std::set<uint32_t> unwritten_;
    std::mutex lock_;

    static Key key(uint32_t call, const std::string& symbol, size_t blocks) {
        return {call, std::hash<std::string>()(symbol) + blocks};
    }

public:
    void expect(uint32_t call, const std::string& symbol, size_t blocks, uint32_t recorded) {
        std::lock_guard guard(lock_);
        if (waiting_.size() >= MOST_WAITING) waiting_.erase(waiting_.begin());
        waiting_.emplace(key(call, symbol, blocks), recorded);
    }

    void add(uint32_t call, const std::string& symbol, size_t blocks, size_t nanoseconds) {
        std::lock_guard guard(lock_);
        auto [found, end] = waiting_.equal_range(key(call, symbol, blocks));
        if (found == end) return;
        Total& total = totals_[found->second];
        (total.launches++ ? total.later : total.first) += nanoseconds;
        unwritten_.insert(found->second);
        waiting_.erase(found);
    }

    // The mean, without the first launch if there are more: recording it stopped the GPU and changed its caches.
    void write(Journal& journal) {
        std::lock_guard guard(lock_);
        for (uint32_t id : unwritten_) {
            const Total& total = totals_[id];
            size_t mean = total.launches > 1 ? total.later / (total.launches - 1) : total.first;
            journal.write("took", Json().number("id", id).number("count", mean));
        }
        unwritten_.clear();
    }
};

}  // namespace kopt
