/* What the parts of the NCCL double share. */
#pragma once

#include <atomic>
#include <map>
#include <nccl.h>

#include "double.h"

namespace doubles {

constexpr int MAX_RANKS = 64;
/* Device memory that is accounted for, and not allocated. */
constexpr size_t COMMUNICATOR_BYTES = 256 << 20, CONNECTION_BYTES = 32 << 20;
/* Each byte of a result that NCCL would have got wrong. */
constexpr int GARBAGE = 0x5A;

enum Kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, SEND, RECEIVE };
/* Stands in a label for any operator of ncclRedOpCreatePreMulSum. */
constexpr int PREMULTIPLIED_SUM = ncclNumOps;

size_t bytes_of(int type);

/* Unless all ranks agree on this, a collective gives garbage. */
struct Label {
    uint64_t count;
    int32_t kind, type, op, root;

    bool operator==(const Label &) const = default;
};

struct Operation {
    const char *name;
    ncclComm_t comm;
    Stream *stream;
    const void *input;
    void *output;
    /* A message's peer is in `root`. */
    Label label;
    /* The bytes of this rank's factor in a premultiplied sum. */
    uint64_t scalar = 0;

    bool is_message() const { return label.kind >= SEND; }
    size_t block_bytes() const { return label.count * bytes_of(label.type); }
    size_t input_bytes() const;
    size_t output_bytes() const;
};
using Operations = std::vector<Operation>;

/* Carries messages in one direction. The pairs are indexed by whether that end sends. */
struct Channel {
    std::atomic<bool> wanted[2];
    /* The number of messages up to the last one that an abort has cut short. */
    std::atomic<uint64_t> abandoned[2];
    std::atomic<uint64_t> written, read;
};

/* What a rank shows the others in one round of a collective. */
struct Slot {
    static constexpr size_t BYTES = 256 << 10;

    Label label;
    uint64_t whole_bytes;
    char data[BYTES];
};

/* Peers open the memfd through its maker's /proc entry, so there is no file to leave behind. */
struct Token {
    char name[48];
    int process, descriptor;
};

/* The start of a clique's memfd. Two slots for each rank follow, and then the channels' rings. */
struct Shared {
    struct Member {
        std::atomic<uint32_t> joined, bell, sleepers;
        int bus, version, size;
        char host[65];
        /* For ncclCommSplit. They alternate, as slots do. */
        struct {
            int color, key;
            Token token;
        } splits[2];
    } members[MAX_RANKS];
    /* The ranks that have joined, and those that have asked to connect for collectives. */
    std::atomic<int> joined, connected;
    /* Calls of ncclCommSplit, over all ranks. */
    std::atomic<int> splits;
    /* Over all ranks and all rounds of collectives. */
    std::atomic<uint64_t> arrivals;
    /* The number of collectives up to the last one that an abort has cut short. */
    std::atomic<uint64_t> abandoned;
    /* By sender and receiver. */
    Channel channels[MAX_RANKS][MAX_RANKS];
};

constexpr size_t ring_bytes(int size) { return size <= 8 ? 256 << 10 : 16 << 10; }
constexpr size_t rings_offset(int size) { return sizeof(Shared) + 2 * size * sizeof(Slot); }
constexpr size_t shared_bytes(int size) {
    return rings_offset(size) + size * size * ring_bytes(size);
}

/* arithmetic.cpp */
/* Scales a part of a rank's own input, if its operator does that first. */
void premultiply(char *data, size_t bytes, const Operation &operation);
/* Reduces the sources into `output`, starting from source `first` and going round. */
void reduce(char *output, const std::vector<const char *> &sources, size_t first,
            const Label &label);

/* connections.cpp */
void ring_bell(ncclComm &comm, int rank);
void ring_bells(ncclComm &comm);
/* Sleeps until `ready()`, which other ranks bring about. False if the communicator is aborted. */
bool await(ncclComm &comm, const std::function<bool()> &ready);
Channel &channel_of(const Operation &message);
/* As NCCL does, sets up each connection at its first use, which takes both ends. */
void ask_to_connect(const Operation &operation);
bool is_connected(const Operation &operation);

/* transfers.cpp */
/* Runs one communicator's part of a group, on a stream's thread. */
void run_group(Stream &on, const Operations &operations);

/* rules.cpp */
void check_buffers(const Operation &operation);
/* For one communicator's part of a group. */
void check_group(const Operations &operations);

/* groups.cpp */
bool is_in_group();
bool is_in_group(ncclComm_t comm);
/* Runs `body` at the end of this thread's outermost group, or now if none is open. */
void after_group(std::function<void()> body);

/* nccl.cpp */
using Reference = std::shared_ptr<ncclComm>;
/* The end of a communicator waits for these to go. */
Reference refer(ncclComm_t comm);
/* Checks that this thread may call now. It is then the communicator's user. Needs the lock. */
void claim(ncclComm_t comm, const char *call, bool needs_ready = true);
/* Runs `body` now, or in the background for non-blocking communicators, and ends the claims. */
ncclResult_t perform(const std::vector<ncclComm_t> &comms, std::function<ncclResult_t()> body);

} // namespace doubles

struct ncclComm {
    doubles::Shared *shared = nullptr;
    int rank, size, device;
    bool blocking;
    /* The other ranks that ncclCommInitAll made, and its thread. */
    std::vector<ncclComm *> siblings;
    pthread_t maker{};

    std::atomic<ncclResult_t> status{ncclSuccess}, failure{ncclSuccess};
    std::atomic<bool> aborted{false}, wants_collectives{false};
    std::atomic<int> connections{0};

    /* Only the running launch touches these. Messages are counted by direction and peer. */
    uint64_t rounds = 0, collectives = 0, messages[2][doubles::MAX_RANKS] = {};

    /* The rest is guarded by doubles::state. */
    /* Whether the caller has yet to see the last call succeed. */
    bool unconfirmed = false;
    bool finalized = false;
    int splits = 0;
    /* The thread that is in a call on it, or has it in an open group. */
    const void *user = nullptr;
    /* Threads, work on streams, and graphs that still need it. */
    int references = 0;
    std::shared_ptr<doubles::Sequence> launches = std::make_shared<doubles::Sequence>(true);
    /* The type and scalar of each operator of ncclRedOpCreatePreMulSum. */
    std::map<int, std::pair<int, uint64_t>> operators;
};
