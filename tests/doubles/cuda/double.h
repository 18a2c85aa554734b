/* What the parts of the CUDA double share. The state lives in its libcuda.so.1.
 *
 * The double is stricter than CUDA: where CUDA would return an error for a misuse, or would go
 * wrong only now and then, it prints "CUDA double: ..." and aborts.
 */
#pragma once

#include <bitset>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

struct CUstream_st;

namespace doubles {

[[noreturn]] __attribute__((format(printf, 1, 2))) void violation(const char *format, ...);

#define REQUIRE(condition, ...) ((condition) ? void() : doubles::violation(__VA_ARGS__))

/* Guards all bookkeeping. Work on a stream runs without it. */
extern std::recursive_mutex &state;
using Lock = std::unique_lock<std::recursive_mutex>;

long setting(const char *name, long otherwise);
/* Whether a test has asked for this fault, to show that it would be caught. */
bool mutated(const char *name);
/* Adds to a number that tests read with double_counter. */
void count(const char *name, long by = 1);
/* Starts a thread that takes no asynchronous signal and is never joined. */
void spawn(std::function<void()> body);

/* Devices and contexts. */
constexpr int MAX_DEVICES = 128;
using Devices = std::bitset<MAX_DEVICES>;
int device_count();
int bus_of(int device);
/* As in cudart, this gives a thread with no context that of device 0. */
int current_device();
/* The same, but makes no context. */
int selected_device();
void select_device(int device);

/* What a stream knows to have ended: all that had by the time `host`, since the host may have seen
 * that, and for each stream all that had by its entry. */
struct Clock {
    uint64_t host = 0;
    std::vector<uint64_t> streams;

    void merge(const Clock &other);
    void set(size_t stream, uint64_t time);
    bool covers(size_t stream, uint64_t time) const {
        return time <= host || (stream < streams.size() && time <= streams[stream]);
    }
};
uint64_t tick();

struct Stream;
struct Capture;
using Work = std::function<void(Stream &)>;

/* A point in a stream. */
struct Marker {
    bool reached = false;
    Clock clock;
    std::chrono::steady_clock::time_point when;
    std::shared_ptr<Capture> capture;
};
using Mark = std::shared_ptr<Marker>;

/* Launches that run one at a time and in order, whichever streams they are on. */
struct Sequence {
    /* Whether CUDA promises the order. If not, a program that relies on it has a race. */
    bool promised;
    Mark last = nullptr;
};
using Sequences = std::set<std::shared_ptr<Sequence>>;

struct Graph {
    std::vector<Work> work;
    /* A replay takes its place in these as a whole. */
    Sequences sequences;
};

struct Stream {
    size_t id;
    int device;
    /* Only the stream's own thread touches this. */
    Clock clock;
    /* Set while work goes into a graph. */
    std::shared_ptr<Capture> capture;
};

CUstream_st *create_stream(bool blocking);
/* Default streams are those of the current device. */
Stream &stream_of(CUstream_st *handle);
void enqueue(Stream &stream, Work work);
void enqueue_in(const Sequences &sequences, Stream &stream, Work work);
/* Enqueues the work and waits for it. */
void finish(Stream &stream, Work work);
Mark record(Stream &stream);
void wait(Stream &stream, const Mark &mark);
void synchronize(const Mark &mark);
void synchronize_device(int device);
bool is_idle(Stream &stream);

/* The modes have the numbers of cudaStreamCaptureMode. */
void begin_capture(Stream &stream, int mode);
Graph end_capture(Stream &stream);
/* 0 outside a capture. */
uint64_t capture_id(Stream &stream);
int exchange_capture_mode(int mode);
/* Whether this is a legacy stream that a capture on a blocking stream puts out of use. */
bool is_barred(Stream &stream);
/* For the calls that CUDA names potentially unsafe during a capture. */
void forbid_in_capture(const char *call);

/* Device addresses cannot be read or written. Their bytes are SHADOW further on.
 * valgrind has no room for the usual size. */
inline const size_t SHADOW = size_t{1} << (std::getenv("CUDA_DOUBLE_SMALL") ? 31 : 37);
constexpr int PINNED = -1;
constexpr int POISON = 0xCD;

struct Pool {
    int device;
    Devices peers = {};
};

struct Extent {
    char *start = nullptr;
    size_t bytes = 0;
    int device = PINNED;
};

constexpr size_t DEVICE_BYTES = size_t{16} << 30;
/* Accounts for device memory that is taken, or with a negative number given back. */
void charge(int device, ptrdiff_t bytes);
size_t free_bytes(int device);

bool is_device(const void *address);
/* The allocation round an address, whether or not it is live. Empty for pageable memory. */
Extent extent_of(const void *address);
void *allocate_pinned(size_t bytes);
/* Memory that exists from now on, as cudaMalloc's does. */
void *allocate_now(int device, size_t bytes);
void *allocate_on(Stream &stream, size_t bytes, Pool *pool);
/* For device or pinned memory. */
void free_now(void *address);
void free_on(Stream &stream, void *address);
/* For work that is running: whether a caching allocator has the memory, so that no tensor does. */
void set_vacant(void *address, bool vacant);
void enable_peer(int device, int peer);
bool reaches(int device, const void *address);

enum Use { READ, WRITE };
/* For work that is running. Checks bounds, lifetime and races, and gives the bytes. */
char *touch(Stream &stream, const void *address, size_t bytes, Use use, const char *who);

inline bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    const auto x = reinterpret_cast<uintptr_t>(a), y = reinterpret_cast<uintptr_t>(b);
    return a_bytes && b_bytes && x < y + b_bytes && y < x + a_bytes;
}

} // namespace doubles
