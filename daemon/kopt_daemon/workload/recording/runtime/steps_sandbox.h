// How the recorder of steps.cpp replies, and all that confines it.
#pragma once
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

namespace {

enum Reply { RECORDED, FAILED, UNCONFINED };
constexpr int REPLIES = 100;  // A descriptor that nothing prints to.

void send(Reply kind, const void* data, size_t size) {
    uint64_t header[] = {kind, size};
    if (write(REPLIES, header, sizeof header) < 0 || write(REPLIES, data, size) < 0) _exit(1);
}

[[noreturn]] void stop(Reply kind, const char* why) {
    send(kind, why, strlen(why));
    _exit(0);
}

[[noreturn]] void fail(const std::string& why) { stop(FAILED, why.c_str()); }

void on_signal(int number) {
    if (number == SIGFPE) stop(FAILED, "division by zero");
    if (number == SIGSEGV || number == SIGBUS) stop(FAILED, "it reads or writes device memory, or crashes");
    stop(FAILED, "it prints, aborts or calls the system");
}

void prepare_process() {
    dup2(STDOUT_FILENO, REPLIES);
    setvbuf(stdout, nullptr, _IONBF, 0);
    mallopt(M_MMAP_MAX, 0);  // The heap is then one range.
    mallopt(M_PERTURB, 1);
    for (auto [kind, most] : {std::pair<int, rlim_t>{RLIMIT_DATA, 1 << 30}, {RLIMIT_CORE, 0}, {RLIMIT_CPU, 300}}) {
        rlimit limit = {most, most};
        setrlimit(kind, &limit);
    }
    static char stack[1 << 16];
    stack_t own = {stack, 0, sizeof stack};
    sigaltstack(&own, nullptr);
    struct sigaction action = {};
    action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGSYS}) sigaction(number, &action, nullptr);
}

}  // namespace

// From here on the process can only compute, read its requests and write its replies.
extern "C" void kopt_confine() {
#ifdef __x86_64__
    constexpr unsigned architecture = AUDIT_ARCH_X86_64;
#else
    constexpr unsigned architecture = AUDIT_ARCH_AARCH64;
#endif
    const sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW), trap = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP);
    auto load = [](unsigned offset) { return sock_filter BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset); };
    auto test = [](unsigned value, uint8_t skip_if, uint8_t skip_unless) {
        return sock_filter BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, skip_if, skip_unless);
    };
    std::vector<sock_filter> steps = {load(offsetof(seccomp_data, arch)), test(architecture, 1, 0), trap, load(0)};
    for (int call : {SYS_read, SYS_brk, SYS_munmap, SYS_mprotect, SYS_futex, SYS_exit_group}) {
        steps.insert(steps.end(), {test(call, 0, 1), allow});
    }
    steps.insert(steps.end(), {test(SYS_write, 0, 3), load(offsetof(seccomp_data, args)), test(REPLIES, 0, 1), allow, trap});
    sock_fprog filter = {(unsigned short)steps.size(), steps.data()};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
        stop(UNCONFINED, strerror(errno));
    }
}
