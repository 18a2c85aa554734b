/* How ranks connect, and how they wake each other. */
#include <climits>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clique.h"

namespace doubles {

void ring_bell(ncclComm &comm, int rank) {
    Shared::Member &member = comm.shared->members[rank];
    ++member.bell;
    if (member.sleepers) syscall(SYS_futex, &member.bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void ring_bells(ncclComm &comm) {
    for (int rank = 0; rank < comm.size; ++rank) ring_bell(comm, rank);
}

bool await(ncclComm &comm, const std::function<bool()> &ready) {
    Shared::Member &own = comm.shared->members[comm.rank];
    for (uint32_t rung = own.bell; !comm.aborted; rung = own.bell) {
        if (comm.failure == ncclSuccess && ready()) return true;
        ++own.sleepers;
        syscall(SYS_futex, &own.bell, FUTEX_WAIT, rung, nullptr, nullptr, 0);
        --own.sleepers;
    }
    return false;
}

Channel &channel_of(const Operation &message) {
    const int rank = message.comm->rank, peer = message.label.root;
    auto &channels = message.comm->shared->channels;
    return message.label.kind == SEND ? channels[rank][peer] : channels[peer][rank];
}

void ask_to_connect(const Operation &operation) {
    ncclComm &comm = *operation.comm;
    if (!operation.is_message()) {
        if (!comm.wants_collectives.exchange(true) && ++comm.shared->connected == comm.size)
            ring_bells(comm);
        return;
    }
    const int peer = operation.label.root;
    if (channel_of(operation).wanted[operation.label.kind == SEND].exchange(true)) return;
    if (peer == comm.rank) return;
    ++comm.connections;
    count("connections");
    charge(comm.device, CONNECTION_BYTES);
    ring_bell(comm, peer);
}

bool is_connected(const Operation &operation) {
    if (operation.is_message()) return channel_of(operation).wanted[operation.label.kind != SEND];
    return operation.comm->shared->connected == operation.comm->size;
}

} // namespace doubles
