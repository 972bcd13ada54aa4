#pragma once
#include "../cooperative_groups.h"

namespace cooperative_groups {

inline void memcpy_async(const thread_group& group, void* to, const void* from, size_t size) {
    size_t piece = (uintptr_t(to) | uintptr_t(from) | size) % 4 ? 1 : 4;
    for (size_t at = group.thread_rank() * piece; at < size; at += group.size() * piece)
        kopt::start_copy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, piece, 0, kopt::kChecked);
    kopt::commit_copies();
}

template <unsigned NewestLeft>
KOPT_INLINE void wait_prior(const thread_group& group, KOPT_LINE) {
    kopt::await_copies(NewestLeft);
    group.sync(line);
}

KOPT_INLINE void wait(const thread_group& group, KOPT_LINE) { wait_prior<0>(group, line); }

}  // namespace cooperative_groups
