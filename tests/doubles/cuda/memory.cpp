/* Device and pinned memory, and the checks of each access that a stream makes.
 *
 * Two accesses race if one writes and nothing orders them: no event, and no chance for the host to
 * have seen the first end before it submitted the second. So a missing wait shows whichever of the
 * two runs first, even when the values come out right.
 */
#include <algorithm>
#include <cstring>
#include <map>
#include <sys/mman.h>

#include "double.h"

namespace doubles {
namespace {

constexpr size_t ALIGNMENT = 512, PAGE = 4096;
/* One allocation of torch's holds many tensors. */
constexpr size_t HISTORY = 512;

struct Access {
    size_t from, to, stream;
    uint64_t time;
    Use use;
    const char *who;
};

struct Allocation : Extent {
    enum { PROMISED, LIVE, FREED } life = LIVE;
    Pool *pool = nullptr;
    bool in_graph = false, vacant = false;
    Access birth{};
    std::vector<Access> history;
};

char *const arena = [] {
    void *start = mmap(nullptr, 2 * SHADOW, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                       -1, 0);
    REQUIRE(start != MAP_FAILED, "cannot reserve addresses for device memory");
    char *shadow = static_cast<char *>(start) + SHADOW;
    REQUIRE(mprotect(shadow, SHADOW, PROT_READ | PROT_WRITE) == 0, "cannot map device memory");
    return static_cast<char *>(start);
}();
/* No address is given out twice, so that a stale pointer never looks valid. */
size_t used = PAGE;
auto &allocations = *new std::map<const void *, Allocation>;
Devices peers[MAX_DEVICES];
size_t pinned_bytes, pool_bytes;

Allocation *find(const void *address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation &found = (--after)->second;
    return address <= found.start + found.bytes ? &found : nullptr;
}

Allocation &add(char *start, size_t bytes, int device) {
    Allocation &made = allocations[start];
    static_cast<Extent &>(made) = {start, bytes, device};
    return made;
}

Allocation &reserve(int device, size_t bytes) {
    char *start = arena + used;
    used += (bytes / ALIGNMENT + 2) * ALIGNMENT;
    REQUIRE(used < SHADOW, "device addresses have run out");
    return add(start, bytes, device);
}

void note(Stream &stream, Allocation &memory, size_t from, size_t to, Use use, const char *who) {
    REQUIRE(memory.life != Allocation::FREED, "%s uses memory after its free", who);
    REQUIRE(memory.life == Allocation::LIVE && (memory.birth.stream == stream.id ||
                                                stream.clock.covers(memory.birth.stream,
                                                                    memory.birth.time)),
            "%s uses memory without waiting for its allocation", who);
    auto &history = memory.history;
    for (const Access &old : history)
        REQUIRE(old.to <= from || to <= old.from || (old.use == READ && use == READ) ||
                    old.stream == stream.id || stream.clock.covers(old.stream, old.time),
                "race: %s on stream %zu %s bytes that %s on stream %zu %s, with no wait between",
                who, stream.id, use == READ ? "reads" : "writes", old.who, old.stream,
                old.use == READ ? "reads" : "writes");
    std::erase_if(history, [&](const Access &old) {
        return from <= old.from && old.to <= to &&
               (use == WRITE || (old.use == READ && old.stream == stream.id));
    });
    if (history.size() == HISTORY) history.erase(history.begin());
    history.push_back({from, to, stream.id, tick(), use, who});
}

/* Gives back the pages round a freed allocation that no other one shares. */
void forget(const Allocation &memory) {
    const auto after = allocations.erase(allocations.find(memory.start));
    const Allocation *before = after == allocations.begin() ? nullptr : &std::prev(after)->second;
    const bool has_after = after != allocations.end() && is_device(after->first);
    size_t from = before && is_device(before->start) ? before->start + before->bytes - arena : 0;
    size_t to = has_after ? after->second.start - arena : used;
    from = (from + PAGE - 1) / PAGE * PAGE;
    to = to / PAGE * PAGE;
    if (from < to) madvise(arena + SHADOW + from, to - from, MADV_DONTNEED);
}

} // namespace

bool is_device(const void *address) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena) < SHADOW;
}

Extent extent_of(const void *address) {
    const Lock lock(state);
    const Allocation *found = find(address);
    return found ? Extent(*found) : Extent();
}

void *allocate_pinned(size_t bytes) {
    /* The extra byte keeps one allocation's end from being the start of the next. */
    void *start =
        mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    std::memset(start, POISON, bytes);
    const Lock lock(state);
    pinned_bytes += bytes;
    return add(static_cast<char *>(start), bytes, PINNED).start;
}

void *allocate_now(int device, size_t bytes) {
    const Lock lock(state);
    char *start = reserve(device, bytes).start;
    std::memset(start + SHADOW, POISON, bytes);
    charge(device, bytes);
    return start;
}

void *allocate_on(Stream &stream, size_t bytes, Pool *pool) {
    const Lock lock(state);
    Allocation &memory = reserve(pool->device, bytes);
    memory.life = Allocation::PROMISED;
    memory.pool = pool;
    memory.in_graph = stream.capture != nullptr;
    enqueue(stream, [&memory](Stream &on) {
        std::memset(memory.start + SHADOW, POISON, memory.bytes);
        const Lock lock(state);
        REQUIRE(memory.life != Allocation::LIVE, "a graph runs again before its memory is freed");
        memory.life = Allocation::LIVE;
        memory.birth.stream = on.id;
        memory.birth.time = tick();
        pool_bytes += memory.bytes;
        charge(memory.device, memory.bytes);
    });
    return memory.start;
}

void free_now(void *address) {
    const Lock lock(state);
    const Allocation *memory = find(address);
    REQUIRE(memory && memory->start == address && !memory->pool,
            "%p is freed twice, or is not from cudaMalloc or cudaHostAlloc", address);
    if (memory->device != PINNED) return charge(memory->device, -memory->bytes), forget(*memory);
    pinned_bytes -= memory->bytes;
    munmap(address, memory->bytes + 1);
    allocations.erase(address);
}

void free_on(Stream &stream, void *address) {
    const Lock lock(state);
    const Allocation *known = find(address);
    REQUIRE(known && known->start == address && is_device(address),
            "cudaFreeAsync of %p, which is no allocation", address);
    REQUIRE(!stream.capture || known->in_graph, "a graph frees memory that no graph allocated");
    const Work release = [address](Stream &on) {
        const Lock lock(state);
        Allocation *memory = find(address);
        REQUIRE(memory, "memory is freed twice");
        note(on, *memory, 0, memory->bytes, WRITE, "cudaFreeAsync");
        memory->life = Allocation::FREED;
        if (memory->pool) pool_bytes -= memory->bytes;
        charge(memory->device, -memory->bytes);
        if (!memory->in_graph) forget(*memory);
    };
    enqueue(mutated("early free") ? stream_of(create_stream(false)) : stream, release);
}

void set_vacant(void *address, bool vacant) {
    const Lock lock(state);
    find(address)->vacant = vacant;
}

void enable_peer(int device, int peer) {
    const Lock lock(state);
    peers[peer].set(device);
}

/* As in CUDA, a pool's memory follows the pool's access and not cudaDeviceEnablePeerAccess. */
bool reaches(int device, const void *address) {
    const Lock lock(state);
    const Allocation *memory = find(address);
    if (!memory || memory->device == PINNED || memory->device == device) return memory;
    return (memory->pool ? memory->pool->peers : peers[memory->device])[device];
}

char *touch(Stream &stream, const void *address, size_t bytes, Use use, const char *who) {
    if (bytes == 0) return nullptr;
    const Lock lock(state);
    Allocation *memory = find(address);
    REQUIRE(memory, "%s uses %s", who,
            is_device(address) ? "memory after its free, or out of bounds" : "pageable memory");
    REQUIRE(!memory->vacant, "%s uses memory that is back with the caching allocator", who);
    const size_t from = static_cast<const char *>(address) - memory->start;
    REQUIRE(bytes <= memory->bytes - from, "%s is out of bounds: bytes %zu to %zu of %zu", who,
            from, from + bytes, memory->bytes);
    note(stream, *memory, from, from + bytes, use, who);
    return memory->start + from + (memory->device == PINNED ? 0 : SHADOW);
}

} // namespace doubles

/* For tests. */
extern "C" {

size_t double_pinned_bytes() {
    const doubles::Lock lock(doubles::state);
    return doubles::pinned_bytes;
}

size_t double_pool_bytes() {
    const doubles::Lock lock(doubles::state);
    return doubles::pool_bytes;
}
}
