// A shadow of shared memory: who last wrote and read each cell, and when. The clock advances at every
// synchronization, and whenever a warp takes its turn.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "state.h"

namespace kopt::races {

using Time = uint64_t;

struct Cell {
    Time settled;  // The barrier interval, or the turn of a warp, in which further reads would add nothing.
    Time written : 52, writer : 10;
    Time readable : 1;  // Written by an atomic, or alike by several threads: reading it is no race.
    Time atomic : 1;
    Time read : 54, reader : 10;
    Time also_read : 54, other_reader : 10;  // An earlier reader, from another warp if there was one.
};

// A store that races unless it leaves the bytes as they were, which shows only after its hook has returned.
struct Suspect {
    Fault fault;
    unsigned char before[64];
};

static Range span;
static Cell* cells;
static size_t cell_count;
static unsigned cell_shift = 2;  // Cells cover four bytes until a narrower access splits them.
static Time now = 1, block_start, last_barrier;
static Time warp_synced[kMaxThreads / kWarpSize];
static Time lane_synced[kMaxThreads][kWarpSize];
static Suspect suspect;

// The gaps between variables are never touched, so they cost no memory.
static void cover(Range shared) {
    span = shared;
    suspect.fault.size = 0;
    if (shared.size + 16 <= cell_count) return;
    free(cells);
    cell_count = shared.size + 16;  // A settled read is let through before its end is checked.
    cells = static_cast<Cell*>(calloc(cell_count, sizeof(Cell)));
}

static KOPT_INLINE void judge_suspect() {
    Fault& fault = suspect.fault;
    if (!KOPT_UNLIKELY(fault.size)) return;
    size_t size = fault.size < sizeof suspect.before ? fault.size : sizeof suspect.before;
    if (memcmp(suspect.before, reinterpret_cast<void*>(fault.address), size)) fail(fault);
    fault.size = 0;
}

static void on_barrier() {
    judge_suspect();
    last_barrier = ++now;
}

static void on_warp_turn() { ++now; }

static void on_block_start() { block_start = last_barrier = ++now; }

static void on_warp_sync(unsigned warp, unsigned lanes, bool whole) {
    ++now;
    if (whole) {
        warp_synced[warp] = now;
        return;
    }
    auto* clocks = &lane_synced[warp * kWarpSize];
    Time joined[kWarpSize] = {};
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
        const Time* known = clocks[lowest(rest)];
        for (unsigned lane = 0; lane < kWarpSize; ++lane) joined[lane] = known[lane] > joined[lane] ? known[lane] : joined[lane];
        joined[lowest(rest)] = now;
    }
    for (unsigned rest = lanes; rest; rest &= rest - 1) memcpy(clocks[lowest(rest)], joined, sizeof joined);
}

static KOPT_INLINE bool same_warp(unsigned a, unsigned b) { return (a ^ b) < kWarpSize; }

static KOPT_INLINE bool is_ordered(Time time, unsigned thread) {
    if (time < last_barrier || thread == current) return true;
    if (!same_warp(thread, current)) return false;
    return time < warp_synced[current / kWarpSize] || time < lane_synced[current][thread % kWarpSize];
}

__attribute__((cold)) static void split_cells() {
    for (size_t i = launch.shared_count; i--;) {
        size_t first = (launch.shared[i].start - span.start) >> cell_shift;
        size_t count = (launch.shared[i].size + (1 << cell_shift) - 1) >> cell_shift;
        for (size_t cell = first + count; cell-- > first;) {
            Cell whole = cells[cell];
            cells[cell] = {};
            cells[2 * cell] = cells[2 * cell + 1] = whole;
        }
    }
    --cell_shift;
}

struct Access {
    uintptr_t address;
    size_t size;
    uintptr_t code;

    Fault fault(Kind kind, bool is_write, unsigned other = 0) const {
        return {kind, code, address, size, is_write, current, 0, 0, other};
    }

    KOPT_INLINE Cell* begin() const {
        while (KOPT_UNLIKELY((address | size) & ((1 << cell_shift) - 1))) split_cells();
        return cells + ((address - span.start) >> cell_shift);
    }
};

static KOPT_INLINE bool is_settled(const Cell& cell) { return cell.settled == last_barrier || cell.settled == now; }

static KOPT_INLINE bool is_settled(size_t offset, size_t size) {
    if (size == 4 && cell_shift == 2) return is_settled(cells[offset / 4]);
    if (size > 16 || (offset | size) & ((1 << cell_shift) - 1)) return false;
    for (size_t cell = offset >> cell_shift; cell < (offset + size) >> cell_shift; ++cell)
        if (!is_settled(cells[cell])) return false;
    return true;
}

static KOPT_INLINE void note_reader(Cell& cell) {
    if (cell.read >= last_barrier && cell.reader != current) {
        if (cell.also_read < last_barrier || same_warp(cell.other_reader, current)) {
            cell.also_read = cell.read;
            cell.other_reader = cell.reader;
        }
        if (cell.written >= block_start && cell.written < last_barrier) {
            if (!same_warp(cell.other_reader, current)) cell.settled = last_barrier;
            else if (cell.read == now) cell.settled = now;
        }
    }
    cell.read = now;
    cell.reader = current;
}

// A wide read may take in padding, so one written cell is enough; the poison speaks for the rest.
static KOPT_INLINE void read(Access access) {
    bool written = false;
    Cell* cell = access.begin();
    for (Cell* end = cell + (access.size >> cell_shift); cell < end; ++cell) {
        written |= cell->written >= block_start;
        if (KOPT_UNLIKELY(!is_ordered(cell->written, cell->writer) && !cell->readable))
            fail(access.fault(Kind::race_with_write, false, cell->writer));
        note_reader(*cell);
    }
    if (KOPT_UNLIKELY(!written)) fail(access.fault(Kind::unwritten, false));
}

__attribute__((cold)) static void accuse(Access access, Kind kind, unsigned other) {
    suspect.fault = access.fault(kind, true, other);
    size_t size = access.size < sizeof suspect.before ? access.size : sizeof suspect.before;
    memcpy(suspect.before, reinterpret_cast<void*>(access.address), size);
}

static KOPT_INLINE void note_writer(Cell& cell, bool readable, bool atomic) {
    cell.written = now;
    cell.writer = current;
    cell.readable = readable;
    cell.atomic = atomic;
}

static KOPT_INLINE void write(Access access) {
    judge_suspect();
    Cell* cell = access.begin();
    for (Cell* end = cell + (access.size >> cell_shift); cell < end; ++cell) {
        bool repeated = !is_ordered(cell->written, cell->writer);
        if (repeated) accuse(access, Kind::race_with_write, cell->writer);
        else if (!is_ordered(cell->read, cell->reader)) accuse(access, Kind::race_with_read, cell->reader);
        else if (!is_ordered(cell->also_read, cell->other_reader)) accuse(access, Kind::race_with_read, cell->other_reader);
        note_writer(*cell, repeated, false);
    }
}

// Plain reads beside atomics pass, because every compare-and-swap loop starts with one.
static void update(Access access) {
    judge_suspect();
    Cell* cell = access.begin();
    for (Cell* end = cell + (access.size >> cell_shift); cell < end; ++cell) {
        if (cell->written < block_start) fail(access.fault(Kind::unwritten, false));
        if (!cell->atomic && !is_ordered(cell->written, cell->writer))
            fail(access.fault(Kind::race_with_write, true, cell->writer));
        note_writer(*cell, true, true);
    }
}

}  // namespace kopt::races
