// Runs one block at a time, one warp at a time. A thread takes a stack of its own only if it has to wait.
#pragma once
#include "fiber.h"
#include "warps.h"

namespace kopt {

struct alignas(64) Thread {
    Place place;
    Thread* next;  // In its warp's chain of lanes that can run.
    Warp* warp;
    bool started;
    Context context;
};

// Most turns of a warp run the same lanes as the one before, so its chain is kept.
struct Chain {
    unsigned lanes;
    Thread* first;
};

static Thread threads[kMaxThreads], *running;
static Chain chains[kMaxThreads / kWarpSize];
static Context home, discarded;
static unsigned thread_count, warp_count;
static unsigned warp_order[kMaxThreads / kWarpSize], lane_order[kWarpSize], warp_turn;
static char* free_stacks[kMaxThreads];
static unsigned free_stack_count;

static struct {
    int line;
    unsigned first_thread;
    Tally arriving, passed;
} gate;

static Thread* chain_ready_lanes(unsigned index) {
    Chain& chain = chains[index];
    unsigned lanes = warps[index].ready;
    warps[index].ready = 0;
    races::on_warp_turn();
    if (chain.lanes == lanes) return chain.first;
    chain = {lanes, nullptr};
    for (unsigned i = kWarpSize; i--;) {
        if (!(lanes >> lane_order[i] & 1)) continue;
        Thread& thread = threads[index * kWarpSize + lane_order[i]];
        thread.next = chain.first;
        chain.first = &thread;
    }
    return chain.first;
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

// Returns null once the block is done.
__attribute__((noinline)) static Thread* pick_after_stall() {
    for (;;) {
        unsigned index = warp_order[warp_turn];
        Warp& warp = warps[index];
        if (warp.waiting) release_groups(warp);
        if (warp.ready) return chain_ready_lanes(index);
        if (++warp_turn < warp_count) continue;
        warp_turn = 0;
        if (!open_barrier()) return nullptr;
    }
}

static KOPT_INLINE Thread* pick(const Thread* after) { return KOPT_UNLIKELY(!after->next) ? pick_after_stall() : after->next; }

static KOPT_INLINE void enter(Thread* thread) {
    running = thread;
    kopt_place = thread->place;
}

static void run_threads() {
    char* stack = free_stacks[free_stack_count];
    Thread* thread = running;
    do {
        thread->started = true;
        launch.kernel();
        thread->started = false;
        thread->warp->alive &= ~(1u << thread->place.rank % kWarpSize);
        if ((thread = pick(thread))) enter(thread);
    } while (thread && !thread->started);
    free_stacks[free_stack_count++] = stack;
    transfer(&discarded, thread ? &thread->context : &home);
    __builtin_unreachable();
}

static KOPT_INLINE void resume(Context* from, Thread* thread) {
    enter(thread);
    if (KOPT_UNLIKELY(!thread->started)) {
        char* top = free_stacks[--free_stack_count];
        prepare(thread->context, top - launch.stacks.size / kMaxThreads / 2, top, run_threads);
    }
    transfer(from, &thread->context);
}

static KOPT_INLINE void wait(Thread* self) {
    Thread* next = pick(self);
    if (next->next) warm(next->next->context);
    resume(&self->context, next);
}

static KOPT_INLINE void arrive(int line, uintptr_t code) {
    if (!gate.arriving.all++) {
        gate.line = line;
        gate.first_thread = current;
    } else if (KOPT_UNLIKELY(gate.line != line)) {
        Fault fault = fault_here(Kind::divergent_barrier, code, gate.line);
        fault.other_thread = gate.first_thread;
        fail(fault);
    }
    wait(running);
}

void barrier(int line) { arrive(line, KOPT_CALLER); }

Tally counting_barrier(bool vote, int line) {
    gate.arriving.yes += vote;
    arrive(line, KOPT_CALLER);
    return gate.passed;
}

uint64_t exchange(WarpOp op, unsigned mask, uint64_t value, unsigned source) {
    Thread* self = running;
    unsigned lane = self->place.rank % kWarpSize;
    Warp& warp = *self->warp;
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
        warps[i].alive = warps[i].ready = lanes >= kWarpSize ? ~0u : (1u << lanes) - 1;
        warps[i].waiting = 0;
    }
    warp_turn = 0;
    gate.arriving = {};
    resume(&home, pick_after_stall());
}

}  // namespace kopt
