// What the shims share. NVRTC has no standard library, and CCCL's takes longer to compile than a kernel does.
#pragma once
namespace std {
using ::ptrdiff_t;
using ::size_t;
using nullptr_t = decltype(nullptr);
}  // namespace std
