// The compiler's sanitizer instrumentation calls these before every access. No sanitizer library is linked.
#pragma once
#include "updates.h"

namespace kopt {

enum class Mode { read, write, atomic };

static KOPT_INLINE bool holds(Range range, uintptr_t address, size_t size) {
    size_t offset = address - range.start;
    return offset < range.size && size <= range.size - offset;
}

static KOPT_INLINE bool any_holds(const Range* ranges, size_t count, uintptr_t address, size_t size) {
    for (size_t i = 0; i < count; ++i)
        if (holds(ranges[i], address, size)) return true;
    return false;
}

[[noreturn]] __attribute__((cold, noinline)) static void reject(Kind kind, uintptr_t address, size_t size, bool is_write,
                                                                uintptr_t code) {
    fail(races::Access{address, size, code}.fault(kind, is_write));
}

// The guard variables of empty constructors lie among the shared variables, and are merely allowed.
template <Mode mode, size_t KnownSize>
__attribute__((noinline)) static void check_slowly(uintptr_t address, size_t given_size, uintptr_t code) {
    size_t size = KnownSize ? KnownSize : given_size;
    if (any_holds(launch.shared, launch.shared_count, address, size)) {
        if (mode == Mode::read) races::read({address, size, code});
        else if (mode == Mode::write) races::write({address, size, code});
        else races::update({address, size, code});
    } else if (!any_holds(launch.allowed, launch.allowed_count, address, size)) {
        reject(Kind::outside, address, size, mode != Mode::read, code);
    }
}

template <Mode mode, size_t KnownSize = 0>
static KOPT_INLINE void check(const void* pointer, size_t size, uintptr_t code) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    size_t offset = address - races::span.start;
    if (offset < races::span.size) {
        if (mode == Mode::read && !KOPT_UNLIKELY(!races::is_settled(offset, size))) return;
    } else if (address - launch.stacks.start < launch.stacks.size) {
        return;
    } else if (any_holds(launch.allowed, launch.allowed_count, address, size)) {
        if (mode == Mode::read) updates::read_slot(address) = address;
        if (mode == Mode::write && updates::read_slot(address) == address) updates::on_update(address, size, code);
        return;
    }
    check_slowly<mode, KnownSize>(address, size, code);
}

static KOPT_INLINE void check_alignment(const void* pointer, size_t size, uintptr_t code) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    if (address & (size - 1)) reject(Kind::misaligned, address, size, false, code);
}

void check_atomic(const void* pointer, size_t size) {
    check_alignment(pointer, size, KOPT_CALLER);
    check<Mode::atomic>(pointer, size, KOPT_CALLER);
}

struct TypeMismatch {
    const char* file;
    uint32_t line, column;
    const void* type;
    unsigned char log_alignment, check;
};

#define KOPT_HOOKS(prefix, size)                                                                        \
    void __tsan_##prefix##read##size(void* address) { check<Mode::read, size>(address, size, KOPT_CALLER); } \
    void __tsan_##prefix##write##size(void* address) { check<Mode::write, size>(address, size, KOPT_CALLER); }
#define KOPT_HOOKS_OF_EACH_SIZE(prefix) \
    KOPT_HOOKS(prefix, 1) KOPT_HOOKS(prefix, 2) KOPT_HOOKS(prefix, 4) KOPT_HOOKS(prefix, 8) KOPT_HOOKS(prefix, 16)

extern "C" {

KOPT_HOOKS_OF_EACH_SIZE()
KOPT_HOOKS_OF_EACH_SIZE(unaligned_)

void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_vptr_read(void*) {}
void __tsan_read_range(void* address, size_t size) { check<Mode::read>(address, size, KOPT_CALLER); }
void __tsan_write_range(void* address, size_t size) { check<Mode::write>(address, size, KOPT_CALLER); }

void* __tsan_memmove(void* to, const void* from, size_t size) {
    if (!size) return to;
    check<Mode::read>(from, size, KOPT_CALLER);
    check<Mode::write>(to, size, KOPT_CALLER);
    return memmove(to, from, size);
}

void* __tsan_memcpy(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));

void* __tsan_memset(void* to, int value, size_t size) {
    if (size) check<Mode::write>(to, size, KOPT_CALLER);
    return memset(to, value, size);
}

// Serves both the alignment check and the check of an index against the whole of a named array.
void __ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, uintptr_t address) {
    size_t alignment = size_t{1} << mismatch->log_alignment;
    reject(address % alignment ? Kind::misaligned : Kind::overrun, address, alignment, mismatch->check == 1, KOPT_CALLER);
}

}  // extern "C"
}  // namespace kopt
