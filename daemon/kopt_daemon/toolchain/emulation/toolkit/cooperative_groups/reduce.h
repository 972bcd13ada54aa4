#pragma once
#include "../cooperative_groups.h"

namespace cooperative_groups {

#define KOPT_FUNCTOR(name, result) \
    template <class T>             \
    struct name {                  \
        T operator()(T a, T b) const { return result; } \
    };

KOPT_FUNCTOR(plus, a + b)
KOPT_FUNCTOR(less, b < a ? b : a)
KOPT_FUNCTOR(greater, a < b ? b : a)
KOPT_FUNCTOR(bit_and, a & b)
KOPT_FUNCTOR(bit_or, a | b)
KOPT_FUNCTOR(bit_xor, a ^ b)

template <class T, class Operation>
T reduce(const coalesced_group& group, T value, Operation operation) {
    unsigned size = group.size(), rank = group.thread_rank();
    for (unsigned step = 16; step; step /= 2) {
        if (step >= size) continue;
        T other = group.shfl_down(value, step);
        if (rank + step < size) value = operation(value, other);
    }
    return group.shfl(value, 0);
}

}  // namespace cooperative_groups
