// Runs one block at a time, one warp at a time. A thread takes a stack of its own only if it has to wait.
#pragma once
#include "fiber.h"
#include "warps.h"

namespace kopt {

constexpr unsigned kNobody = ~0u;

static Place places[kMaxThreads];
static Context contexts[kMaxThreads], home, discarded;
static unsigned thread_count, warp_count;
static unsigned warp_order[kMaxThreads / kWarpSize], warp_turn;
static unsigned first_lane, next_lane[kWarpSize];
static char* free_stacks[kMaxThreads];
static unsigned free_stack_count;

static struct {
    int line;
    unsigned first_thread;
    Tally arriving, passed;
} gate;

static KOPT_INLINE unsigned take_lane(Warp& warp, unsigned lane) {
    while (!(warp.ready >> lane & 1)) lane = next_lane[lane];
    warp.ready &= ~(1u << lane);
    return lane;
}

// Threads that have exited count as arrived, as on the hardware.
static bool open_barrier() {
    races::on_barrier();
    if (!gate.arriving.all) return false;
    gate.passed = gate.arriving;
    gate.arriving = {};
    for (unsigned i = 0; i < warp_count; ++i) warps[i].ready = warps[i].alive;
    return true;
}

__attribute__((noinline)) static unsigned pick_after_stall() {
    for (;;) {
        unsigned index = warp_order[warp_turn];
        Warp& warp = warps[index];
        if (!warp.ready && warp.waiting) release_groups(warp);
        if (warp.ready) return index * kWarpSize + take_lane(warp, first_lane);
        if (++warp_turn < warp_count) continue;
        warp_turn = 0;
        if (!open_barrier()) return kNobody;
    }
}

static KOPT_INLINE unsigned pick(unsigned after) {
    Warp& warp = warps[after / kWarpSize];
    if (KOPT_UNLIKELY(!warp.ready)) return pick_after_stall();
    return (after & -kWarpSize) + take_lane(warp, next_lane[after % kWarpSize]);
}

// Makes `thread` current, and says whether it has yet to start.
static KOPT_INLINE bool enter(unsigned thread) {
    current = thread;
    kopt_place = places[thread];
    Warp& warp = warps[thread / kWarpSize];
    unsigned bit = 1u << thread % kWarpSize;
    if (!(warp.fresh & bit)) return false;
    warp.fresh &= ~bit;
    return true;
}

static void run_threads() {
    char* stack = free_stacks[free_stack_count];
    unsigned next;
    do {
        unsigned self = current;
        launch.kernel();
        warps[self / kWarpSize].alive &= ~(1u << self % kWarpSize);
        next = pick(self);
    } while (next != kNobody && enter(next));
    free_stacks[free_stack_count++] = stack;
    transfer(&discarded, next == kNobody ? &home : &contexts[next]);
    __builtin_unreachable();
}

static KOPT_INLINE void resume(Context* from, unsigned thread) {
    if (enter(thread)) {
        char* top = free_stacks[--free_stack_count];
        prepare(contexts[thread], top - launch.stacks.size / kMaxThreads / 2, top, run_threads);
    }
    transfer(from, &contexts[thread]);
}

static KOPT_INLINE void wait(unsigned self) { resume(&contexts[self], pick(self)); }

static KOPT_INLINE void arrive(int line, uintptr_t code) {
    if (!gate.arriving.all++) {
        gate.line = line;
        gate.first_thread = current;
    } else if (KOPT_UNLIKELY(gate.line != line)) {
        Fault fault = fault_here(Kind::divergent_barrier, code, gate.line);
        fault.other_thread = gate.first_thread;
        fail(fault);
    }
    wait(current);
}

void barrier(int line) { arrive(line, KOPT_CALLER); }

Tally counting_barrier(bool vote, int line) {
    gate.arriving.yes += vote;
    arrive(line, KOPT_CALLER);
    return gate.passed;
}

uint64_t exchange(WarpOp op, unsigned mask, uint64_t value, unsigned source) {
    unsigned self = current, lane = self % kWarpSize;
    Warp& warp = warps[self / kWarpSize];
    warp.request[lane] = {op, mask};
    warp.source[lane] = source;
    warp.value[lane] = value;
    warp.code[lane] = KOPT_CALLER;
    warp.waiting |= 1u << lane;
    const uint64_t* result = &warp.result[lane];
    wait(self);
    return *result;
}

__attribute__((noinline)) static void run_block() {
    for (unsigned i = 0; i < warp_count; ++i) {
        unsigned lanes = thread_count - i * kWarpSize;
        warps[i].alive = warps[i].fresh = warps[i].ready = lanes >= kWarpSize ? ~0u : (1u << lanes) - 1;
        warps[i].waiting = 0;
    }
    warp_turn = 0;
    gate.arriving = {};
    resume(&home, pick_after_stall());
}

}  // namespace kopt
