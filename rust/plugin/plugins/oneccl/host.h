/* Collectives on host memory, each with a request. */
#pragma once

#include "exchange.h"
#include "operations.h"

namespace alcoll {

using Request = std::shared_ptr<Call>;

inline alcoll_status begin(alcoll_handle comm, const char *name,
                           std::function<void(const Member &)> body, alcoll_handle *handle) {
    auto request = std::make_unique<Request>();
    *request = as_comm(comm).start(name, std::move(body));
    *handle = reinterpret_cast<alcoll_handle>(request.release());
    return ALCOLL_OK;
}

inline alcoll_status comm_begin(const alcoll_operation *operation, alcoll_handle *request) {
    return guarded("starting an operation", [&] {
        /* oneCCL 2022 would crash. */
        if (is_message(*operation)) throw std::invalid_argument("a message needs a stream");
        const auto body = [operation = *operation](const Member &member) {
            issue(operation, member).wait();
        };
        return begin(operation->comm, name_of(operation->kind), body, request);
    });
}

inline alcoll_status comm_exchange(alcoll_handle comm, const alcoll_segment *sends,
                                   const alcoll_segment *receives, alcoll_handle *request) {
    return guarded("starting an exchange", [&] {
        const int32_t size = as_comm(comm).ranks().size;
        const auto body = [sends = Segments(sends, sends + size),
                           receives = Segments(receives, receives + size)](const Member &member) {
            exchange(member, sends, receives);
        };
        return begin(comm, "ccl::alltoallv", body, request);
    });
}

inline alcoll_status test(alcoll_handle *handle) {
    Request *request = reinterpret_cast<Request *>(*handle);
    const alcoll_status status = (*request)->state();
    if (status != ALCOLL_PENDING) {
        delete request;
        *handle = 0;
    }
    return status;
}

} // namespace alcoll
