// Switching stacks. The switch is inlined and jumps, so calls and returns stay paired for the branch predictor.
#pragma once
#include "../abi.h"

#if defined(__x86_64__) || defined(__aarch64__)

namespace kopt {

struct Context {
    void *stack, *code, *frame;
};

static KOPT_INLINE void warm(const Context& context) {
    for (int offset = 0; offset < 128; offset += 64) __builtin_prefetch(static_cast<char*>(context.stack) + offset);
}

#ifdef __x86_64__

static KOPT_INLINE void prepare(Context& context, char*, char* top, void (*entry)()) {
    context = {top - sizeof(void*), reinterpret_cast<void*>(entry), nullptr};
}

static KOPT_INLINE void transfer(Context* from, Context* to) {
    asm volatile(
        "leaq 1f(%%rip), %%rax\n movq %%rsp, (%0)\n movq %%rax, 8(%0)\n movq %%rbp, 16(%0)\n"
        "movq (%1), %%rsp\n movq 16(%1), %%rbp\n jmpq *8(%1)\n1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
          "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
          "memory", "cc");
}

#else

static KOPT_INLINE void prepare(Context& context, char*, char* top, void (*entry)()) {
    context = {top, reinterpret_cast<void*>(entry), nullptr};
}

static KOPT_INLINE void transfer(Context* from, Context* to) {
    register Context* saved asm("x0") = from;
    register Context* resumed asm("x1") = to;
    asm volatile(
        "mov x2, sp\n adr x3, 1f\n stp x2, x3, [x0]\n str x29, [x0, #16]\n"
        "ldp x2, x3, [x1]\n ldr x29, [x1, #16]\n mov sp, x2\n br x3\n1:"
        : "+r"(saved), "+r"(resumed)
        :
        : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", "x17", "x18",
          "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30", "v0", "v1", "v2", "v3", "v4",
          "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20",
          "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31", "memory", "cc");
}

#endif

}  // namespace kopt

#else
#include <ucontext.h>

namespace kopt {

using Context = ucontext_t;

static void warm(const Context&) {}

static void prepare(Context& context, char* bottom, char* top, void (*entry)()) {
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = bottom;
    context.uc_stack.ss_size = top - bottom;
    makecontext(&context, entry, 0);
}

static void transfer(Context* from, Context* to) { swapcontext(from, to); }

}  // namespace kopt

#endif
