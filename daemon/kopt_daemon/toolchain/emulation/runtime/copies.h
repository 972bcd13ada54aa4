// Asynchronous copies land as late as they may, and their target holds poison until then: a missing wait shows.
#pragma once
#include "hooks.h"

namespace kopt {

struct Copy {
    void* to;
    char data[16];
    unsigned size, group;
    uintptr_t checked_code;  // Zero in an unchecked build.
};

struct CopyQueue {
    static constexpr unsigned kCapacity = 128;
    races::Time block;
    unsigned oldest, next, open_group;
    Copy copies[kCapacity];
};

static CopyQueue copy_queues[kMaxThreads];

static CopyQueue& own_queue() {
    CopyQueue& queue = copy_queues[current];
    if (queue.block != races::block_start) queue.oldest = queue.next = queue.open_group = 0;
    queue.block = races::block_start;
    return queue;
}

static void land_oldest(CopyQueue& queue) {
    const Copy& copy = queue.copies[queue.oldest++ % queue.kCapacity];
    if (copy.checked_code) check<Mode::write>(copy.to, copy.size, copy.checked_code);
    memcpy(copy.to, copy.data, copy.size);
}

void start_copy(void* to, const void* from, size_t size, size_t zeros, bool checked) {
    if (size > sizeof(Copy::data) || zeros > size) fail(fault_here(Kind::trap, KOPT_CALLER));
    if (checked) {
        check_alignment(to, size, KOPT_CALLER);
        check<Mode::write>(to, size, KOPT_CALLER);
    }
    if (checked && zeros < size) {
        check_alignment(from, size, KOPT_CALLER);
        check<Mode::read>(from, size - zeros, KOPT_CALLER);
    }
    memset(to, kPoison, size);
    CopyQueue& queue = own_queue();
    if (queue.next - queue.oldest == queue.kCapacity) land_oldest(queue);
    Copy& copy = queue.copies[queue.next++ % queue.kCapacity];
    copy = {to, {}, unsigned(size), queue.open_group, checked ? KOPT_CALLER : 0};
    memcpy(copy.data, from, size - zeros);
}

void commit_copies() { ++own_queue().open_group; }

void await_copies(size_t newest_left) {
    CopyQueue& queue = own_queue();
    while (queue.oldest != queue.next && queue.copies[queue.oldest % queue.kCapacity].group + newest_left < queue.open_group)
        land_oldest(queue);
}

}  // namespace kopt
