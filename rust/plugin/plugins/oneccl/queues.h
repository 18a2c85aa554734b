/* Operations on SYCL memory. A stream's handle is the address of an in-order sycl::queue. */
#pragma once

#include <sycl/sycl.hpp>

#include "operations.h"

namespace alcoll {

inline sycl::queue &queue_of(alcoll_stream stream) {
    if (!stream.handle) throw std::invalid_argument("the address of a SYCL queue is null");
    return *reinterpret_cast<sycl::queue *>(stream.handle);
}

inline VendorComm *join_on_queue(const Token &token, alcoll_ranks ranks, alcoll_stream like) {
    const sycl::queue &queue = queue_of(like);
    const auto make = [ranks, device = queue.get_device(),
                       context = queue.get_context()](const Store &store) {
        ccl::device own = ccl::create_device(sycl::device(device));
        return ccl::create_communicator(ranks.size, ranks.rank, own,
                                        ccl::create_context(sycl::context(context)), store);
    };
    return new VendorComm(token, ranks, make);
}

/* Waits for what is on the queue now, and not for what others add. */
inline void drain(sycl::queue &queue) {
    if (!queue.ext_oneapi_empty()) queue.ext_oneapi_submit_barrier().wait();
}

/* The bytes that an operation reads and writes on this rank. */
inline std::pair<size_t, size_t> extents(const alcoll_operation &operation, alcoll_ranks ranks) {
    const size_t bytes = operation.count * ccl::get_datatype_size(datatype(operation.type));
    const size_t on_root = ranks.rank == operation.peer ? bytes : 0;
    switch (operation.kind) {
    case ALCOLL_REDUCE: return {bytes, on_root};
    case ALCOLL_REDUCE_SCATTER: return {bytes * ranks.size, bytes};
    case ALCOLL_BROADCAST: return {on_root, bytes};
    case ALCOLL_ALLGATHER: return {bytes, bytes * ranks.size};
    case ALCOLL_SEND: return {bytes, 0};
    case ALCOLL_RECEIVE: return {0, bytes};
    default: return {bytes, bytes};
    }
}

/* oneCCL refuses shared USM, and a mix of kinds. This gives device memory to stand in for any other
 * kind, or null. A call that fails keeps it, since the queue may still be using it. */
inline void *stand_in(const void *memory, size_t bytes, const sycl::queue &queue) {
    if (!bytes || sycl::get_pointer_type(memory, queue.get_context()) == sycl::usm::alloc::device)
        return nullptr;
    if (void *made = sycl::malloc_device(bytes, queue)) return made;
    throw std::runtime_error("the device has no room for " + std::to_string(bytes) + " bytes");
}

inline void run(const alcoll_operation &operation, const Member &member, sycl::queue &queue) {
    const auto [read, written] = extents(operation, member.ranks);
    void *input = stand_in(operation.input, read, queue);
    void *output = stand_in(operation.output, written, queue);
    if (input) queue.memcpy(input, operation.input, read);
    alcoll_operation staged = operation;
    staged.input = input ? input : operation.input;
    staged.output = output ? output : written ? operation.output : nullptr;

    /* oneCCL's own copies would block its worker on the queue's earlier work. */
    drain(queue);
    const ccl::stream stream = ccl::create_stream(queue);
    issue(staged, member, stream).wait();

    if (output) queue.memcpy(operation.output, output, written);
    drain(queue);
    for (void *memory : {input, output})
        if (memory) sycl::free(memory, queue);
}

/* Goes ahead of each message. One that was never received outlives its communicator, whose tags
 * oneCCL then gives to a later one. */
struct Label {
    uint64_t comm;
    uint64_t bytes;
};

/* Sends a message's label, or receives it and drops what is left from earlier communicators. */
inline void pass_label(const alcoll_operation &message, const Member &member, sycl::queue &queue) {
    const auto pass = [&](void *memory, uint64_t bytes) {
        alcoll_operation part = message;
        part.input = part.output = memory;
        part.count = bytes;
        part.type = ALCOLL_UINT8;
        run(part, member, queue);
    };
    const uint64_t bytes = message.count * ccl::get_datatype_size(datatype(message.type));
    Label label{member.token.number, bytes};
    for (pass(&label, sizeof label); label.comm != member.token.number; pass(&label, sizeof label))
        pass(std::vector<char>(label.bytes).data(), label.bytes);
    if (label.bytes != bytes)
        throw std::length_error("the message has " + std::to_string(label.bytes) + " bytes, not " +
                                std::to_string(bytes));
}

/* A group runs one operation at a time, as between GPUs a message can hold up its caller or the
 * queue until the other end is there. All ranks take the messages in one order, so none waits in a
 * circle, and in rounds of disjoint pairs. Collectives come first and keep their order. */
inline std::pair<int32_t, int32_t> place_of(const alcoll_operation &operation, int32_t rank) {
    if (!is_message(operation)) return {-1, 0};
    return {rank ^ operation.peer, operation.kind == ALCOLL_SEND ? rank : operation.peer};
}

inline alcoll_status comm_launch(const alcoll_operation *operations, int32_t count) {
    return guarded("launching operations", [&] {
        if (count < 1) return ALCOLL_OK;
        VendorComm &comm = as_comm(operations[0].comm);
        const int32_t rank = comm.ranks().rank;
        std::vector<alcoll_operation> group(operations, operations + count);
        for (const alcoll_operation &operation : group)
            if (operation.comm != operations[0].comm)
                throw std::invalid_argument("a group must stay within one communicator");
        std::stable_sort(group.begin(), group.end(), [&](const auto &left, const auto &right) {
            return place_of(left, rank) < place_of(right, rank);
        });
        /* Copies, since a call that is given up may outlast the caller's. */
        std::vector<sycl::queue> queues;
        for (const auto &operation : group) queues.push_back(queue_of(operation.stream));
        const char *name = count == 1 ? name_of(group[0].kind) : "a group of oneCCL operations";
        comm.launch(name, [group, queues](const Member &member) mutable {
            for (size_t at = 0; at < group.size() && !member.given_up; ++at) {
                if (is_message(group[at])) pass_label(group[at], member, queues[at]);
                run(group[at], member, queues[at]);
            }
        });
        return ALCOLL_OK;
    });
}

} // namespace alcoll
