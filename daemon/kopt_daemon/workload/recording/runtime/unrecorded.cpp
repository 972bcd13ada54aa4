// What program_build.py points a call at when neither the program nor the recording runtime defines it.
extern "C" {

long write(int, const void*, unsigned long);
void _exit(int);
void kopt_mark_stale();

int kopt_succeed() { return 0; }
int kopt_write_unseen() { return kopt_mark_stale(), 0; }

// The call gives an index or a count. Later launches would take whatever stood in its place for a size.
void kopt_needs_result() {
    const char message[] = "\nIt needs an integer that a library computes on the GPU.\n";
    write(2, message, sizeof message - 1), _exit(1);
}

void kopt_missing() {
    const char message[] = "\nIt calls a function from a file or a library that kopt did not build.\n";
    write(2, message, sizeof message - 1), _exit(1);
}
}
