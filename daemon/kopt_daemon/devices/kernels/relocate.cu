// Moves the pointers that a buffer holds between the program's addresses and those of a replay.

struct Move {
    u64 from, size, to, new_size;  // The sizes differ where floats are held as doubles.
};

// `moves` are sorted by `from`. A pointer just past the end of one belongs to it, unless the next starts there.
__global__ void kopt_relocate(u64* words, u64 count, const Move* moves, u64 move_count) {
    FOR_EACH(i, count) {
        u64 word = words[i], low = 0, high = move_count;
        while (high - low > 1) (moves[(low + high) / 2].from <= word ? low : high) = (low + high) / 2;
        Move move = moves[low];
        u64 offset = word - move.from;
        if (offset > move.size) continue;
        bool grows = move.new_size >= move.size;
        words[i] = move.to + (grows ? offset * (move.new_size / move.size) : offset / (move.size / move.new_size));
    }
}
