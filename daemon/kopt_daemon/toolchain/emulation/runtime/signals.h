// Turns a crash in a kernel into a fault of its launch.
#pragma once
#include <signal.h>
#include <ucontext.h>

#include "state.h"

namespace kopt {

#if defined(__x86_64__)
static uintptr_t code_address(const ucontext_t& context) { return context.uc_mcontext.gregs[REG_RIP]; }

// Integer division by zero does not trap on a GPU. Steps over the `div` or `idiv`, leaving all bits set.
static bool skip_division(ucontext_t& context) {
    auto* code = reinterpret_cast<const unsigned char*>(code_address(context));
    while (*code == 0x66 || *code == 0x64 || (*code & 0xf0) == 0x40) ++code;
    if ((*code & 0xfe) != 0xf6) return false;
    bool bytewise = *code++ == 0xf6;
    unsigned mode = *code >> 6, base = *code++ & 7;
    if (mode != 3 && base == 4) base = *code++ & 7;
    code += mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0;
    auto& registers = context.uc_mcontext.gregs;
    registers[REG_RIP] = reinterpret_cast<greg_t>(code);
    registers[REG_RAX] |= bytewise ? 0xffff : 0xffffffff;
    if (!bytewise) registers[REG_RDX] = 0xffffffff;
    return true;
}
#elif defined(__aarch64__)
static uintptr_t code_address(const ucontext_t& context) { return context.uc_mcontext.pc; }
static bool skip_division(ucontext_t&) { return false; }
#else
static uintptr_t code_address(const ucontext_t&) { return 0; }
static bool skip_division(ucontext_t&) { return false; }
#endif

class CrashGuard {
  public:
    CrashGuard() {
        static char memory[1 << 16];
        stack_t stack = {};
        stack.ss_sp = memory;
        stack.ss_size = sizeof memory;
        sigaltstack(&stack, &previous_stack);
        struct sigaction action = {};
        action.sa_sigaction = handle;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &action, &previous[i]);
    }

    ~CrashGuard() {
        for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &previous[i], nullptr);
        sigaltstack(&previous_stack, nullptr);
    }

  private:
    static void handle(int number, siginfo_t* info, void* data) {
        auto& context = *static_cast<ucontext_t*>(data);
        if (number == SIGFPE && skip_division(context)) return;
        // Other faults carry a return address, which lies just after the instruction.
        Fault fault = fault_here(Kind::signal, code_address(context) + 1, number);
        fault.address = reinterpret_cast<uintptr_t>(info->si_addr);
        fail(fault);
    }

    static constexpr int kCount = 5;
    static constexpr int kSignals[kCount] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
    struct sigaction previous[kCount];
    stack_t previous_stack;
};

}  // namespace kopt
