/* What NCCL requires of an operation's buffers, and of the operations in a group. */
#include "clique.h"

namespace doubles {
namespace {

/* The operations of a group run at the same time. */
void check_independence(const Operations &operations) {
    struct Range {
        const Operation *of;
        size_t bytes;
        Use use;
    };
    std::multimap<const void *, Range> ranges;
    for (const Operation &each : operations) {
        if (each.input_bytes()) ranges.insert({each.input, {&each, each.input_bytes(), READ}});
        if (each.output_bytes()) ranges.insert({each.output, {&each, each.output_bytes(), WRITE}});
    }
    for (auto first = ranges.begin(); first != ranges.end(); ++first) {
        const Operation &a = *first->second.of;
        const void *end = static_cast<const char *>(first->first) + first->second.bytes;
        for (auto next = std::next(first); next != ranges.end() && next->first < end; ++next) {
            const Operation &b = *next->second.of;
            /* A broadcast that is repeated writes the same bytes again. */
            const bool is_twin = a.label.kind == BROADCAST && a.label == b.label &&
                                 a.input == b.input && a.output == b.output;
            REQUIRE(&a == &b || is_twin || (first->second.use == READ && next->second.use == READ),
                    "%s and %s in one group share memory that one writes", a.name, b.name);
        }
    }
}

} // namespace

void check_buffers(const Operation &each) {
    const ncclComm &comm = *each.comm;
    const char *input = static_cast<const char *>(each.input);
    const char *output = static_cast<const char *>(each.output);
    for (const auto &[buffer, bytes] :
         {std::pair(input, each.input_bytes()), std::pair(output, each.output_bytes())}) {
        if (bytes == 0) continue;
        const Extent extent = extent_of(buffer);
        REQUIRE(is_device(buffer) && (!extent.start || extent.device == comm.device),
                "%s has a buffer that is not on device %d", each.name, comm.device);
        REQUIRE(reinterpret_cast<uintptr_t>(buffer) % bytes_of(each.label.type) == 0,
                "%s has a misaligned buffer", each.name);
    }
    const size_t own = comm.rank * each.block_bytes();
    const bool in_place = each.label.kind == ALLGATHER        ? input == output + own
                          : each.label.kind == REDUCE_SCATTER ? output == input + own
                                                              : input == output;
    REQUIRE(in_place || !overlap(input, each.input_bytes(), output, each.output_bytes()),
            "%s has buffers that overlap and are not in place", each.name);
}

void check_group(const Operations &operations) {
    const ncclComm_t comm = operations[0].comm;
    int unmatched = 0;
    for (const Operation &each : operations) {
        if (each.is_message() && each.label.root == comm->rank)
            unmatched += each.label.kind == SEND ? 1 : -1;
        REQUIRE(each.stream->capture == operations[0].stream->capture,
                "a group is captured in part");
        if (!each.is_message() && pthread_equal(comm->maker, pthread_self()))
            for (ncclComm_t sibling : comm->siblings)
                REQUIRE(is_in_group(sibling), "one thread drives several ranks without a group");
    }
    REQUIRE(unmatched == 0, "a message to oneself lacks its other end in the same group");
    check_independence(operations);
}

} // namespace doubles
