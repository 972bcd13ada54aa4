// Blocks, tiles of a warp, coalesced groups, and the grid's ranks.
#pragma once

namespace kopt {
void grid_wide_sync();  // Never defined: blocks run one after another.
}

namespace cooperative_groups {

// A set of lanes of one warp or, with no lanes, the whole block.
class thread_group {
  public:
    KOPT_INLINE explicit thread_group(unsigned lanes) : lanes(lanes) {}
    KOPT_INLINE void sync(KOPT_LINE) const { lanes ? __syncwarp(lanes) : __syncthreads(line); }
    KOPT_INLINE unsigned num_threads() const { return lanes ? __popc(lanes) : blockDim.x * blockDim.y * blockDim.z; }
    KOPT_INLINE unsigned size() const { return num_threads(); }
    KOPT_INLINE unsigned thread_rank() const { return lanes ? __popc(lanes & ((1u << kopt::lane()) - 1)) : kopt::thread_rank(); }

    unsigned lanes;
};

class thread_block : public thread_group {
  public:
    KOPT_INLINE thread_block() : thread_group(0) {}
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 dim_threads() { return blockDim; }
    static dim3 group_dim() { return blockDim; }
};

KOPT_INLINE thread_block this_thread_block() { return {}; }

class grid_group {
  public:
    static void sync() { kopt::grid_wide_sync(); }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
    static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z); }
    static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
    static unsigned long long size() { return num_threads(); }
    static unsigned long long thread_rank() { return block_rank() * thread_block().size() + kopt::thread_rank(); }
};

inline grid_group this_grid() { return {}; }

class coalesced_group : public thread_group {
  public:
    KOPT_INLINE explicit coalesced_group(unsigned lanes, unsigned rank = 0, unsigned count = 1)
        : thread_group(lanes), rank(rank), count(count) {}
    KOPT_INLINE unsigned meta_group_rank() const { return rank; }
    KOPT_INLINE unsigned meta_group_size() const { return count; }

    // Groups shuffle values of any size, a word at a time.
    template <class T>
    T shfl(T value, unsigned source) const {
        unsigned words[(sizeof(T) + 3) / 4] = {}, lane = lane_of(source % size());
        __builtin_memcpy(words, &value, sizeof(T));
        for (unsigned& word : words) word = __shfl_sync(lanes, word, lane);
        __builtin_memcpy(&value, words, sizeof(T));
        return value;
    }

    template <class T>
    T shfl_up(T value, unsigned delta) const { return shfl_or_own(value, thread_rank() - delta); }
    template <class T>
    T shfl_down(T value, unsigned delta) const { return shfl_or_own(value, thread_rank() + delta); }
    template <class T>
    T shfl_xor(T value, unsigned flipped) const { return shfl_or_own(value, thread_rank() ^ flipped); }
    template <class T>
    unsigned match_any(T value) const { return as_ranks(__match_any_sync(lanes, value)); }
    template <class T>
    unsigned match_all(T value, int& same) const { return as_ranks(__match_all_sync(lanes, value, &same)); }
    int any(int vote) const { return __any_sync(lanes, vote); }
    int all(int vote) const { return __all_sync(lanes, vote); }
    unsigned ballot(int vote) const { return as_ranks(__ballot_sync(lanes, vote)); }

    unsigned lane_of(unsigned member) const {
        if (lanes == ~0u) return member;
        unsigned rest = lanes;
        while (member--) rest &= rest - 1;
        return __ffs(rest) - 1;
    }

  private:
    template <class T>
    T shfl_or_own(T value, unsigned source) const { return shfl(value, source < size() ? source : thread_rank()); }

    unsigned as_ranks(unsigned chosen) const {
        unsigned ranks = 0;
        for (unsigned member = 0; member < size(); ++member) ranks |= (chosen >> lane_of(member) & 1) << member;
        return ranks;
    }

    unsigned rank, count;
};

KOPT_INLINE coalesced_group coalesced_threads(KOPT_LINE) { return coalesced_group(__activemask(line)); }

inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
    unsigned rank = parent.thread_rank() / size, lanes = 0;
    if (!parent.lanes) lanes = ~0u >> (32 - size) << (kopt::lane() & -size);
    for (unsigned member = rank * size; parent.lanes && member < min((rank + 1) * size, parent.size()); ++member)
        lanes |= 1u << coalesced_group(parent.lanes).lane_of(member);
    return coalesced_group(lanes, rank, (parent.size() + size - 1) / size);
}

template <class Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
    return coalesced_group(__match_any_sync(parent.lanes, label));
}

inline coalesced_group binary_partition(const coalesced_group& parent, bool side) { return labeled_partition(parent, side); }

template <unsigned Size, class Parent = void>
class thread_block_tile : public coalesced_group {
    static_assert(Size <= 32, "tiles wider than a warp");

  public:
    KOPT_INLINE thread_block_tile(coalesced_group group) : coalesced_group(group) {}
    static constexpr unsigned num_threads() { return Size; }
    static constexpr unsigned size() { return Size; }
    KOPT_INLINE unsigned thread_rank() const { return kopt::lane() % Size; }
};

template <unsigned Size, class Parent>
KOPT_INLINE thread_block_tile<Size> tiled_partition(const Parent& parent) { return tiled_partition(parent, Size); }

inline thread_block_tile<1> this_thread() { return coalesced_group(1u << kopt::lane()); }
KOPT_INLINE void sync(const thread_group& group, KOPT_LINE) { group.sync(line); }
inline void sync(const grid_group& group) { group.sync(); }

}  // namespace cooperative_groups
