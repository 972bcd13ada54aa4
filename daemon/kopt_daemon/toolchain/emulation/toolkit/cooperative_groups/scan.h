#pragma once
#include "reduce.h"

namespace cooperative_groups {

template <class T, class Operation = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Operation operation = {}) {
    for (unsigned step = 1; step < group.size(); step *= 2) {
        T other = group.shfl_up(value, step);
        if (group.thread_rank() >= step) value = operation(other, value);
    }
    return value;
}

template <class T, class Operation = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Operation operation = {}) {
    T before = group.shfl_up(inclusive_scan(group, value, operation), 1);
    return group.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
