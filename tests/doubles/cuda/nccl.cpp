/* The life of a communicator in the NCCL double, and which thread may call it when. */
#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <set>
#include <string>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>
#include <utility>

#include "clique.h"

using namespace doubles;

namespace {

auto &live = *new std::set<ncclComm_t>;
auto &released = *new std::condition_variable_any;
std::atomic<const char *> last_error{""};
thread_local char this_thread;

int version() { return setting("DOUBLE_NCCL_VERSION", NCCL_VERSION_CODE); }

std::string path_of(const Token &token) {
    return "/proc/" + std::to_string(token.process) + "/fd/" + std::to_string(token.descriptor);
}

bool is_open(const Token &token) {
    char target[128] = {};
    return readlink(path_of(token).c_str(), target, sizeof target - 1) > 0 &&
           std::strstr(target, token.name);
}

/* Null if the maker has gone, or has given the clique up. */
Shared *open_clique(const Token &token, size_t bytes) {
    if (!is_open(token)) return nullptr;
    const int file = open(path_of(token).c_str(), O_RDWR | O_CLOEXEC);
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory == MAP_FAILED ? nullptr : static_cast<Shared *>(memory);
}

ncclComm_t arrive(const Token &token, int size, int rank, int device, bool blocking) {
    REQUIRE(std::strncmp(token.name, "nccl-double", 11) == 0, "that is no ncclUniqueId");
    REQUIRE(rank >= 0 && rank < size && size <= MAX_RANKS, "there is no rank %d of %d", rank, size);
    auto *comm = new ncclComm;
    comm->rank = rank, comm->size = size, comm->device = device, comm->blocking = blocking;
    /* Without the clique's memory, this rank waits for peers that never come. */
    const size_t bytes = shared_bytes(size);
    if (!(comm->shared = open_clique(token, bytes)))
        comm->shared = static_cast<Shared *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    Shared::Member &own = comm->shared->members[rank];
    own.bus = bus_of(device), own.version = version(), own.size = size;
    gethostname(own.host, sizeof own.host);
    REQUIRE(!own.joined.exchange(1), "rank %d joins with one ncclUniqueId twice", rank);
    if (++comm->shared->joined >= size) ring_bells(*comm);
    const Lock lock(state);
    live.insert(comm);
    count("ncclCommInit");
    charge(device, COMMUNICATOR_BYTES);
    return comm;
}

ncclResult_t meet(ncclComm &comm) {
    const Shared::Member *first = comm.shared->members, *last = first + comm.size;
    if (!await(comm, [&] { return comm.shared->joined >= comm.size; })) return ncclInternalError;
    std::set<std::pair<std::string, int>> buses;
    for (const auto *member = first; member < last; ++member) {
        REQUIRE(member->size == comm.size, "ranks disagree on the size of a communicator");
        REQUIRE(member->version == version(), "ranks with different NCCL versions join");
        buses.emplace(member->host, member->bus);
    }
    if (int(buses.size()) == comm.size) return ncclSuccess;
    last_error = "Duplicate GPU detected : two ranks are both on one CUDA device";
    return ncclInvalidUsage;
}

ncclResult_t join(ncclComm_t *made, Token token, int size, int rank, int device, bool blocking) {
    ncclComm_t comm = *made = arrive(token, size, rank, device, blocking);
    return perform({comm}, [comm, token] {
        const ncclResult_t result = meet(*comm);
        /* One process may have several ranks, and the number may come to mean another file. */
        const Lock lock(state);
        if (token.process == getpid() && is_open(token)) close(token.descriptor);
        return result;
    });
}

/* Like NCCL, this waits for the communicator's work, and for its graphs to be destroyed. */
void reclaim(ncclComm_t comm) {
    Lock lock(state);
    released.wait(lock, [&] { return comm->references == 0; });
    munmap(comm->shared, shared_bytes(comm->size));
    count("connections", -comm->connections);
    charge(comm->device, -(COMMUNICATOR_BYTES + comm->connections * CONNECTION_BYTES));
}

ncclResult_t end(ncclComm_t comm, const char *call, bool abort) {
    if (!comm) return ncclSuccess;
    Lock lock(state);
    claim(comm, call, !abort);
    count(call);
    live.erase(comm);
    comm->aborted = abort;
    ring_bell(*comm, comm->rank);
    lock.unlock();
    after_group([comm] { reclaim(comm); });
    return ncclSuccess;
}

} // namespace

Reference doubles::refer(ncclComm_t comm) {
    const Lock lock(state);
    ++comm->references;
    return Reference(comm, [](ncclComm_t done) {
        const Lock lock(state);
        --done->references;
        released.notify_all();
    });
}

void doubles::claim(ncclComm_t comm, const char *call, bool needs_ready) {
    REQUIRE(live.count(comm), "%s on a communicator that is aborted or destroyed", call);
    REQUIRE(!comm->user || comm->user == &this_thread, "%s while another thread is in a call",
            call);
    REQUIRE(!needs_ready || !comm->unconfirmed, "%s before the last call was seen to end", call);
    comm->user = &this_thread;
}

ncclResult_t doubles::perform(const std::vector<ncclComm_t> &comms,
                              std::function<ncclResult_t()> body) {
    std::vector<Reference> held;
    Lock lock(state);
    for (ncclComm_t comm : comms) {
        REQUIRE(comm->blocking == comms[0]->blocking, "a group mixes blocking and non-blocking");
        held.push_back(refer(comm));
        if (!comm->blocking) comm->status = ncclInProgress;
        comm->unconfirmed = !comm->blocking;
    }
    const auto run = [held, body] {
        const ncclResult_t result = body();
        for (const Reference &comm : held) comm->status = result;
        return result;
    };
    count("threads", !comms[0]->blocking);
    lock.unlock();
    const ncclResult_t result = comms[0]->blocking ? run() : (spawn(run), ncclInProgress);
    lock.lock();
    for (ncclComm_t comm : comms) comm->user = nullptr;
    return result;
}

extern "C" {

ncclResult_t ncclGetVersion(int *code) { return *code = version(), ncclSuccess; }

const char *ncclGetLastError(ncclComm_t) { return last_error; }

const char *ncclGetErrorString(ncclResult_t result) {
    const char *texts[] = {"no error",         "unhandled cuda error", "unhandled system error",
                           "internal error",   "invalid argument",     "invalid usage",
                           "remote process exited or there was a network error",
                           "NCCL operation in progress"};
    return unsigned(result) < std::size(texts) ? texts[result] : "unknown result code";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    unsigned long long nonce = 0;
    Token token{};
    REQUIRE(getrandom(&nonce, sizeof nonce, 0) > 0, "no random bytes");
    std::snprintf(token.name, sizeof token.name, "nccl-double-%016llx", nonce);
    token.process = getpid();
    token.descriptor = memfd_create(token.name, MFD_CLOEXEC);
    if (ftruncate(token.descriptor, shared_bytes(MAX_RANKS))) return ncclSystemError;
    *id = {};
    std::memcpy(id, &token, sizeof token);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    REQUIRE(!config || config->magic == 0xcafebeef, "a config lacks NCCL_CONFIG_INITIALIZER");
    REQUIRE(!is_in_group(), "initialisation in a group is not modelled");
    Token token;
    std::memcpy(&token, &id, sizeof token);
    return join(made, token, size, rank, current_device(), !config || config->blocking != 0);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *made,
                           ncclConfig_t *config) {
    REQUIRE(parent->blocking, "a split of a non-blocking communicator is not modelled");
    Lock lock(state);
    claim(parent, __func__);
    count(__func__);
    const int turn = parent->splits++;
    lock.unlock();
    Shared &shared = *parent->shared;
    const auto wish_of = [&](int rank) -> auto & { return shared.members[rank].splits[turn % 2]; };
    ncclUniqueId id;
    if (const ncclResult_t error = ncclGetUniqueId(&id)) return error;
    auto &own = wish_of(parent->rank) = {color, key, {}};
    std::memcpy(&own.token, &id, sizeof(Token));
    if (++shared.splits % parent->size == 0) ring_bells(*parent);
    const ncclResult_t result = perform({parent}, [&] {
        const auto has_all = [&] { return shared.splits >= (turn + 1) * parent->size; };
        return await(*parent, has_all) ? ncclSuccess : ncclInternalError;
    });
    std::vector<std::pair<int, int>> part;
    for (int rank = 0; rank < parent->size; ++rank)
        if (wish_of(rank).color == color) part.emplace_back(wish_of(rank).key, rank);
    std::sort(part.begin(), part.end());
    const int rank = std::ranges::find(part, std::pair(key, parent->rank)) - part.begin();
    const bool is_left_out = result != ncclSuccess || color == NCCL_SPLIT_NOCOLOR;
    if (is_left_out || rank != 0) close(own.token.descriptor);
    if (is_left_out) return *made = nullptr, result;
    const Token token = wish_of(part[0].second).token;
    return join(made, token, part.size(), rank, parent->device, !config || config->blocking != 0);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices) {
    forbid_in_capture("ncclCommInitAll");
    std::set<int> distinct;
    for (int rank = 0; rank < count; ++rank) distinct.insert(devices ? devices[rank] : rank);
    if (count < 1 || *distinct.begin() < 0 || *distinct.rbegin() >= device_count())
        return ncclInvalidArgument;
    if (int(distinct.size()) < count) return ncclInvalidUsage;
    ncclUniqueId id;
    if (const ncclResult_t error = ncclGetUniqueId(&id)) return error;
    Token token;
    std::memcpy(&token, &id, sizeof token);
    for (int rank = 0; rank < count; ++rank)
        comms[rank] = arrive(token, count, rank, devices ? devices[rank] : rank, true);
    close(token.descriptor);
    for (int rank = 0; rank < count; ++rank) {
        comms[rank]->siblings.assign(comms, comms + count);
        comms[rank]->maker = pthread_self();
    }
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    Lock lock(state);
    REQUIRE(live.count(comm), "%s on a communicator that is aborted or destroyed", __func__);
    /* Since NCCL 2.26 this joins and frees the last group's job, so it is a call like any other.
     * A blocking communicator leaves no such job. */
    if (!comm->blocking) {
        REQUIRE(!is_in_group(comm), "ncclCommGetAsyncError inside a group");
        claim(comm, __func__, false);
        lock.unlock();
        sched_yield();
        lock.lock();
        comm->user = nullptr;
    }
    *error = comm->failure ? comm->failure : comm->status;
    if (*error == ncclSuccess) comm->unconfirmed = false;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) {
    const Lock lock(state);
    REQUIRE(live.count(comm), "ncclCommCount on a communicator that is aborted or destroyed");
    REQUIRE(!comm->unconfirmed, "ncclCommCount before the last call was seen to end");
    return *count = comm->size, ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    return *rank = comm->rank, ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    Lock lock(state);
    claim(comm, "ncclCommFinalize");
    count(__func__);
    REQUIRE(!std::exchange(comm->finalized, true), "ncclCommFinalize is called twice");
    const Mark last = comm->launches->last;
    lock.unlock();
    return perform({comm}, [last] { return last ? synchronize(last) : void(), ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end(comm, "ncclCommDestroy", false); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return end(comm, "ncclCommAbort", true); }

/* For tests. */

/* Every communicator of this process reports a network error, and its work stalls. */
void double_nccl_fail() {
    const Lock lock(state);
    last_error = "the double's network went down";
    for (ncclComm_t comm : live) comm->failure = ncclRemoteError;
}

int double_nccl_live() {
    const Lock lock(state);
    return live.size();
}
}
