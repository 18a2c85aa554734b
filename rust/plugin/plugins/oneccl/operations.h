/* The ABI's operations as oneCCL's. A trailing stream makes them work on SYCL memory. */
#pragma once

#include "comm.h"

namespace alcoll {

inline ccl::datatype datatype(int32_t type) {
    switch (type) {
    case ALCOLL_INT8: return ccl::datatype::int8;
    case ALCOLL_INT16: return ccl::datatype::int16;
    case ALCOLL_INT32: return ccl::datatype::int32;
    case ALCOLL_INT64: return ccl::datatype::int64;
    case ALCOLL_UINT8: return ccl::datatype::uint8;
    case ALCOLL_UINT16: return ccl::datatype::uint16;
    case ALCOLL_UINT32: return ccl::datatype::uint32;
    case ALCOLL_UINT64: return ccl::datatype::uint64;
    case ALCOLL_FLOAT32: return ccl::datatype::float32;
    case ALCOLL_FLOAT64: return ccl::datatype::float64;
    default: throw std::invalid_argument("oneCCL is not given type " + std::to_string(type));
    }
}

inline ccl::reduction reduction(int32_t op) {
    switch (op) {
    case ALCOLL_SUM: return ccl::reduction::sum;
    case ALCOLL_PROD: return ccl::reduction::prod;
    case ALCOLL_MIN: return ccl::reduction::min;
    case ALCOLL_MAX: return ccl::reduction::max;
    default: throw std::invalid_argument("oneCCL is not given operator " + std::to_string(op));
    }
}

inline const char *name_of(int32_t kind) {
    switch (kind) {
    case ALCOLL_ALLREDUCE: return "ccl::allreduce";
    case ALCOLL_REDUCE: return "ccl::reduce";
    case ALCOLL_REDUCE_SCATTER: return "ccl::reduce_scatter";
    case ALCOLL_BROADCAST: return "ccl::broadcast";
    case ALCOLL_ALLGATHER: return "ccl::allgather";
    case ALCOLL_SEND: return "ccl::send";
    case ALCOLL_RECEIVE: return "ccl::recv";
    default: throw std::invalid_argument("there is no operation " + std::to_string(kind));
    }
}

inline bool is_message(const alcoll_operation &operation) {
    return operation.kind == ALCOLL_SEND || operation.kind == ALCOLL_RECEIVE;
}

template <class... Stream>
ccl::event issue(const alcoll_operation &operation, const Member &member, const Stream &...stream) {
    const ccl::communicator &ranks = *member.communicator;
    const ccl::datatype type = datatype(operation.type);
    const size_t count = operation.count;
    const int peer = operation.peer;
    void *input = const_cast<void *>(operation.input), *output = operation.output;
    switch (operation.kind) {
    case ALCOLL_ALLREDUCE:
        return ccl::allreduce(input, output, count, type, reduction(operation.op), ranks,
                              stream...);
    case ALCOLL_REDUCE:
        return ccl::reduce(input, output, count, type, reduction(operation.op), peer, ranks,
                           stream...);
    case ALCOLL_REDUCE_SCATTER:
        return ccl::reduce_scatter(input, output, count, type, reduction(operation.op), ranks,
                                   stream...);
    case ALCOLL_BROADCAST:
        return ccl::broadcast(member.ranks.rank == peer ? input : output, output, count, type, peer,
                              ranks, stream...);
    case ALCOLL_ALLGATHER: return ccl::allgather(input, output, count, type, ranks, stream...);
    case ALCOLL_SEND: return ccl::send(input, count, type, peer, ranks, stream...);
    default: return ccl::recv(output, count, type, peer, ranks, stream...);
    }
}

} // namespace alcoll
