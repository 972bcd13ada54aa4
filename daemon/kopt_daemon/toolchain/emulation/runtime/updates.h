// Lost updates in global memory: two threads each read a location and then change it, with nothing to order them.
// Run one after the other they give the right sum, so no schedule would show it. Both tables forget, but never invent.
#pragma once
#include "races.h"

namespace kopt::updates {

struct Update {
    uintptr_t address;
    races::Time time;
    uint64_t block;
    unsigned thread;
};

static uintptr_t recent_reads[64];
static Update recent_updates[1 << 12];
static races::Time launch_start;
static bool handing_over;  // The kernel passes data between blocks on purpose, in ways that this check cannot follow.

static void on_launch() {
    launch_start = ++races::now;
    handing_over = false;
    memset(recent_reads, 0, sizeof recent_reads);
}

// Hashed, or the same index into two buffers would always collide.
static KOPT_INLINE uintptr_t& read_slot(uintptr_t address) { return recent_reads[address * 0x9e3779b97f4a7c15u >> 58]; }

__attribute__((noinline)) static void on_update(uintptr_t address, size_t size, uintptr_t code) {
    if (handing_over) return;
    races::judge_suspect();
    Update& last = recent_updates[address / 4 % (1 << 12)];
    if (last.address == address && last.time >= launch_start &&
        (last.block != current_block || !races::is_ordered(last.time, last.thread))) {
        races::accuse({address, size, code}, Kind::lost_update, last.thread);
        races::suspect.fault.detail = last.block;
    }
    last = {address, races::now, current_block, current};
}

}  // namespace kopt::updates

void kopt::hand_over() { updates::handing_over = true; }
