#pragma once

KOPT_INLINE void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zeros = 0) {
    kopt::start_copy(to, from, size, zeros, kopt::kChecked);
}
KOPT_INLINE void __pipeline_commit() { kopt::commit_copies(); }
KOPT_INLINE void __pipeline_wait_prior(size_t newest_left) { kopt::await_copies(newest_left); }
