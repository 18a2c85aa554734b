/* Calls on floats over shared memory with nothing around them: no checks, no timeouts, no Python. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

enum { SLICE = 64 << 10, LINE = 16, FLAGS = 1 << 16 }; /* floats, floats, bytes */

static char *memory;
static int rank, size;
static unsigned step, round_number;

size_t bare_bytes(int ranks) { return FLAGS + 2 * sizeof(float) * SLICE * ranks * ranks; }

void bare_join(char *shared, int our_rank, int ranks) {
    memory = shared, rank = our_rank, size = ranks;
}

static atomic_uint *flag(int of) { return (atomic_uint *)(memory + 128 * of); }

static float *area(int of) {
    return (float *)(memory + FLAGS) + (size_t)(2 * of + round_number % 2) * SLICE * size;
}

void bare_barrier(void) {
    atomic_store_explicit(flag(rank), ++step, memory_order_release);
    for (int peer = 0; peer < size; ++peer)
        while ((int)(atomic_load_explicit(flag(peer), memory_order_acquire) - step) < 0) {}
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* On some CPUs memcpy is several times slower than this when another core holds the lines. */
static void copy(float *restrict to, const float *restrict from, size_t count) {
    for (size_t at = 0; at < count; ++at) to[at] = from[at];
}

static void add(float *restrict sum, float *restrict term, size_t count) {
    for (size_t at = 0; at < count; ++at) sum[at] += term[at];
}

/* Leaves the sum in both places. */
static void add_last(float *restrict sum, float *restrict term, size_t count) {
    for (size_t at = 0; at < count; ++at) term[at] = sum[at] += term[at];
}

/* Each rank sums one slice of the chunk, and then copies the others' sums. */
static void sum_chunk(float *x, size_t count) {
    const size_t width = ((count + size - 1) / size + LINE - 1) / LINE * LINE;
    size_t start[size], length[size];
    for (int owner = 0; owner < size; ++owner) {
        start[owner] = least(count, owner * width);
        length[owner] = least(width, count - start[owner]);
        if (owner != rank) copy(area(rank) + start[owner], x + start[owner], length[owner]);
    }
    bare_barrier();
    for (int ahead = size - 1; ahead > 0; --ahead)
        (ahead > 1 ? add : add_last)(x + start[rank], area((rank + ahead) % size) + start[rank],
                                     length[rank]);
    bare_barrier();
    for (int owner = 0; owner < size; ++owner)
        if (owner != rank)
            copy(x + start[owner], area((owner + 1) % size) + start[owner], length[owner]);
    ++round_number;
}

void bare_allreduce(float *x, size_t count, size_t calls) {
    const size_t chunk = (size_t)SLICE * size;
    while (calls--)
        for (size_t at = 0; at < count; at += chunk) sum_chunk(x + at, least(chunk, count - at));
}

void bare_barriers(size_t calls) {
    while (calls--) bare_barrier();
}

/* Copies past the caches, where the CPU can. */
static void stream(float *restrict to, const float *restrict from, size_t count) {
    size_t at = 0;
#ifdef __SSE__
    at = least(count, -(uintptr_t)to % 64 / sizeof(float));
    copy(to, from, at);
    for (; at + 4 <= count; at += 4) _mm_stream_ps(to + at, _mm_loadu_ps(from + at));
    _mm_sfence();
#endif
    copy(to + at, from + at, count - at);
}

enum route { CACHED, STREAMED, DIRECT };

/* A call that only moves data. What a rank sends to another lies at from[sender * size + receiver]
 * in its x, and goes to that entry of `to` in the other's out. Both are -1 if nothing does. */
struct move {
    const float *x;
    float *out;
    size_t count;
    const int64_t *from, *to;
    enum route route;
};

struct origin {
    pid_t pid;
    const float *x;
};

static struct origin *origin(int of) { return (struct origin *)((char *)flag(of) + 64); }

static void deliver(const struct move *move, int sender, const float *from, size_t at, size_t count) {
    const int is_beyond_cache = move->count * sizeof(float) >= 16 << 20;
    (is_beyond_cache ? stream : copy)(move->out + move->to[sender * size + rank] + at, from, count);
}

static void move_own(const struct move *move) {
    const int64_t from = move->from[rank * size + rank];
    if (from >= 0) deliver(move, rank, move->x + from, 0, move->count);
}

static int move_directly(const struct move *move) {
    int failed = 0;
    bare_barrier();
    for (int sender = (rank + 1) % size; sender != rank; sender = (sender + 1) % size) {
        const int pair = sender * size + rank;
        if (move->from[pair] < 0) continue;
        const size_t bytes = move->count * sizeof(float);
        const struct iovec local = {move->out + move->to[pair], bytes};
        const struct iovec remote = {(void *)(origin(sender)->x + move->from[pair]), bytes};
        failed |= process_vm_readv(origin(sender)->pid, &local, 1, &remote, 1, 0) != (ssize_t)bytes;
    }
    move_own(move);
    bare_barrier();
    return failed;
}

/* Data that is for several ranks is staged once, in the lane of the first. */
static int lane(const struct move *move, int sender, int receiver) {
    const int64_t *from = move->from + sender * size;
    int first = 0;
    while (first == sender || from[first] != from[receiver]) ++first;
    return first;
}

static void move_in_chunks(const struct move *move) {
    const size_t width = least(SLICE, SLICE / 8 + move->count / 32 / LINE * LINE);
    for (size_t at = 0; at < move->count; at += width, ++round_number) {
        const size_t count = least(width, move->count - at);
        for (int receiver = 0; receiver < size; ++receiver) {
            const int64_t from = move->from[rank * size + receiver];
            if (receiver != rank && from >= 0 && lane(move, rank, receiver) == receiver)
                (move->route == STREAMED ? stream : copy)(area(rank) + receiver * width,
                                                          move->x + from + at, count);
        }
        bare_barrier();
        for (int sender = (rank + 1) % size; sender != rank; sender = (sender + 1) % size)
            if (move->from[sender * size + rank] >= 0)
                deliver(move, sender, area(sender) + lane(move, sender, rank) * width, at, count);
    }
    move_own(move);
}

/* Non-zero if the system denied a read. */
int bare_move(const struct move *move, size_t calls) {
    int failed = 0;
    *origin(rank) = (struct origin){getpid(), move->x};
    while (calls--)
        if (move->route == DIRECT)
            failed |= move_directly(move);
        else
            move_in_chunks(move);
    return failed;
}
