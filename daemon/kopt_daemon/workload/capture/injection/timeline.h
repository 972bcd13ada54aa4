// The GPU's time outside kernels: copies, memsets, and the gaps in which nothing runs.
#pragma once
#include <algorithm>
#include <cstdint>
#include <map>
#include <set>

#include "journal.h"

namespace kopt {

class Timeline {
    static constexpr size_t MOST_WAITING = 1 << 20;
    // A longer gap is the host's own work, and not the cost of starting the kernel after it.
    static constexpr uint64_t LONGEST_WAIT_NS = 200'000;

    struct Work {
        uint64_t start, end;
        const std::string* symbol;
    };
    struct Total {
        size_t count = 0, nanoseconds = 0, bytes = 0;
        void add(uint64_t time, size_t size = 0) { ++count, nanoseconds += time, bytes += size; }
    };

    std::vector<Work> waiting_;
    std::set<std::string> symbols_;
    std::map<std::string, Total> totals_, waits_;
    uint64_t busy_until_ = 0;
    std::mutex lock_;

    void add(const Work& work) {
        if (work.start && work.end >= work.start) waiting_.push_back(work);
        if (waiting_.size() >= MOST_WAITING) settle(MOST_WAITING / 2);
    }

    // Records arrive out of order, from several threads and streams, so only the oldest are final.
    void settle(size_t count) {
        std::sort(waiting_.begin(), waiting_.end(), [](const Work& a, const Work& b) { return a.start < b.start; });
        for (size_t index = 0; index < count; ++index) {
            const Work& work = waiting_[index];
            if (uint64_t gap = work.start - busy_until_; busy_until_ && work.start > busy_until_) {
                totals_["gaps"].add(gap);
                if (work.symbol) waits_[*work.symbol].add(std::min(gap, LONGEST_WAIT_NS));
            }
            busy_until_ = std::max(busy_until_, work.end);
        }
        waiting_.erase(waiting_.begin(), waiting_.begin() + count);
    }

public:
    void kernel(const char* symbol, uint64_t start, uint64_t end) {
        std::lock_guard guard(lock_);
        add({start, end, &*symbols_.insert(symbol).first});
    }

    void transfer(const char* kind, uint64_t start, uint64_t end, size_t bytes) {
        std::lock_guard guard(lock_);
        totals_[kind].add(start && end > start ? end - start : 0, bytes);
        add({start, end, nullptr});
    }

    void finish(Journal& journal) {
        std::lock_guard guard(lock_);
        settle(waiting_.size());
        for (auto& [kind, total] : totals_) {
            Json event = Json().text("kind", kind).number("count", total.count);
            journal.write("outside", event.number("nanoseconds", total.nanoseconds).number("bytes", total.bytes));
        }
        for (auto& [symbol, total] : waits_) {
            journal.write("wait", Json().text("symbol", symbol).number("nanoseconds", total.nanoseconds));
        }
    }
};

}  // namespace kopt
