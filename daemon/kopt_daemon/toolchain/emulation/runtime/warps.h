// Warp-level operations. They complete only once no lane of the warp can run, so arriving at one costs a few stores.
#pragma once
#include "races.h"

namespace kopt {

struct Request {
    WarpOp op;
    unsigned mask;

    bool operator==(Request other) const { return op == other.op && mask == other.mask; }
};

struct Warp {
    // Sets of lanes. When none is running, one that is only alive waits at the block's barrier.
    unsigned alive, ready, waiting;
    Request request[kWarpSize];
    unsigned source[kWarpSize];
    uint64_t value[kWarpSize], result[kWarpSize];
    uintptr_t code[kWarpSize];
};

static Warp warps[kMaxThreads / kWarpSize];

// CUDA leaves a shuffle from an absent lane undefined. These bits are a NaN in every floating-point type.
constexpr uint64_t kUndefined = ~uint64_t{0};

template <class Predicate>
static KOPT_INLINE unsigned lanes_where(unsigned lanes, Predicate holds) {
    unsigned found = 0;
    for (; lanes; lanes &= lanes - 1) found |= unsigned(holds(lowest(lanes))) << lowest(lanes);
    return found;
}

static int64_t combine(WarpOp op, int64_t a, int64_t b) {
    switch (op) {
        case WarpOp::add: return a + b;
        case WarpOp::min: return a < b ? a : b;
        case WarpOp::max: return a > b ? a : b;
        case WarpOp::bit_and: return a & b;
        case WarpOp::bit_or: return a | b;
        default: return a ^ b;
    }
}

static uint64_t common_result(const Warp& warp, WarpOp op, unsigned group) {
    if (op == WarpOp::sync || op == WarpOp::active) return group;
    if (op == WarpOp::ballot) return lanes_where(group, [&](unsigned lane) { return warp.value[lane] != 0; });
    int64_t total = warp.value[lowest(group)];
    while (group &= group - 1) total = combine(op, total, warp.value[lowest(group)]);
    return total;
}

static void complete(Warp& warp, WarpOp op, unsigned group) {
    if (op == WarpOp::shuffle && group == ~0u) {
        for (unsigned lane = 0; lane < kWarpSize; ++lane) warp.result[lane] = warp.value[warp.source[lane]];
    } else if (op == WarpOp::shuffle) {
        for (unsigned rest = group; rest; rest &= rest - 1) {
            unsigned source = warp.source[lowest(rest)];
            warp.result[lowest(rest)] = group >> source & 1 ? warp.value[source] : kUndefined;
        }
    } else if (op == WarpOp::match) {
        for (unsigned rest = group; rest; rest &= rest - 1) {
            uint64_t own = warp.value[lowest(rest)];
            warp.result[lowest(rest)] = lanes_where(group, [&](unsigned lane) { return warp.value[lane] == own; });
        }
    } else {
        uint64_t result = common_result(warp, op, group);
        for (unsigned rest = group; rest; rest &= rest - 1) warp.result[lowest(rest)] = result;
    }
    warp.waiting &= ~group;
    warp.ready |= group;
    if (op != WarpOp::active) races::on_warp_sync(&warp - warps, group, group == warp.alive);
}

static KOPT_INLINE unsigned lanes_asking(const Warp& warp, unsigned lanes, Request request) {
    unsigned differences = 0;
    for (Request other : warp.request) differences |= (unsigned(other.op) ^ unsigned(request.op)) | (other.mask ^ request.mask);
    return differences ? lanes_where(lanes, [&](unsigned lane) { return warp.request[lane] == request; }) : lanes;
}

// Lets go every group of waiting lanes that is whole. For __activemask, the mask holds the line of the call.
static void release_groups(Warp& warp) {
    unsigned first = unsigned(&warp - warps) * kWarpSize;
    for (unsigned rest = warp.waiting; rest;) {
        Request request = warp.request[lowest(rest)];
        unsigned group = lanes_asking(warp, rest, request);
        rest &= ~group;
        if (request.op == WarpOp::active || group == (request.mask & warp.alive)) {
            complete(warp, request.op, group);
        } else if (unsigned strangers = group & ~request.mask) {
            current = first + lowest(strangers);
            fail(fault_here(Kind::not_in_mask, warp.code[lowest(strangers)], request.mask));
        }
    }
    if (warp.ready) return;
    unsigned lane = lowest(warp.waiting);
    Request request = warp.request[lane];
    current = first + lane;
    Fault fault = fault_here(Kind::deadlock, warp.code[lane], request.mask);
    fault.other_thread = first + lowest(request.mask & warp.alive & ~lanes_asking(warp, warp.waiting, request));
    fail(fault);
}

}  // namespace kopt
