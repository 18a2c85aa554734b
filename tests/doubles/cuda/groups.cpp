/* The double of NCCL's operations, and of the groups that launch them. */
#include <algorithm>
#include <cstring>
#include <unistd.h>
#include <utility>

#include "clique.h"

using namespace doubles;

namespace {

/* Communicators launch in the order in which they entered the group. */
using Group = std::vector<std::pair<ncclComm_t, Operations>>;

thread_local int depth;
thread_local Group group;
thread_local std::vector<std::function<void()>> deferred;

Operations &operations_of(ncclComm_t comm) {
    for (auto &[member, operations] : group)
        if (member == comm) return operations;
    return group.emplace_back(comm, Operations()).second;
}

/* A collective's kernel may take the whole device, so no other can count on running beside it. */
const std::shared_ptr<Sequence> &sequence_of(int device) {
    static auto &sequences = *new std::map<int, std::shared_ptr<Sequence>>;
    return sequences.try_emplace(device, std::make_shared<Sequence>(false)).first->second;
}

void launch(ncclComm_t comm, const Operations &operations) {
    static const bool has_one_queue = setting("CUDA_DEVICE_MAX_CONNECTIONS", 8) == 1;
    const Lock lock(state);
    Stream &first = *operations[0].stream;
    std::set<Stream *> others;
    Sequences sequences{comm->launches};
    for (const Operation &each : operations) {
        if (each.stream != &first) others.insert(each.stream);
        if (has_one_queue || !each.is_message()) sequences.insert(sequence_of(comm->device));
    }
    for (Stream *other : others) wait(first, record(*other));
    enqueue_in(sequences, first,
               [held = refer(comm), operations](Stream &on) { run_group(on, operations); });
    for (Stream *other : others) wait(*other, record(first));
    count("launches");
}

ncclResult_t connect_and_launch(const Group &all) {
    for (const auto &[comm, operations] : all)
        std::for_each(operations.begin(), operations.end(), ask_to_connect);
    for (const auto &[comm, operations] : all)
        for (const Operation &each : operations)
            if (!await(*comm, [&] { return is_connected(each); })) return ncclInternalError;
    if (const long delay = setting("DOUBLE_NCCL_DELAY_US", 0)) usleep(delay);
    for (const auto &[comm, operations] : all)
        if (!operations.empty()) launch(comm, operations);
    return ncclSuccess;
}

/* The call keeps a copy of the scalar, so its operator may be destroyed at once. */
void resolve_operator(Operation &operation) {
    Label &label = operation.label;
    if (label.op >= 0 && label.op <= ncclAvg) return;
    const auto found = operation.comm->operators.find(label.op);
    REQUIRE(found != operation.comm->operators.end(), "%s has no such operator", operation.name);
    REQUIRE(found->second.first == label.type, "%s has another type's operator", operation.name);
    label.op = PREMULTIPLIED_SUM;
    operation.scalar = found->second.second;
}

ncclResult_t submit(Operation operation, cudaStream_t stream) {
    ncclGroupStart();
    {
        const Lock lock(state);
        ncclComm_t comm = operation.comm;
        claim(comm, operation.name);
        count(operation.name);
        const Label &label = operation.label;
        REQUIRE(!comm->finalized, "%s after ncclCommFinalize", operation.name);
        REQUIRE(label.root >= 0 && label.root < comm->size, "%s names rank %d of %d",
                operation.name, label.root, comm->size);
        resolve_operator(operation);
        REQUIRE(comm->blocking || stream != cudaStreamPerThread,
                "%s names the per-thread stream, but another thread launches it", operation.name);
        /* NCCL takes a default stream to be that of the communicator's device. */
        const int before = current_device();
        select_device(comm->device);
        operation.stream = &stream_of(stream);
        select_device(before);
        REQUIRE(operation.stream->device == comm->device, "%s on another device's stream",
                operation.name);
        check_buffers(operation);
        if (const ncclResult_t error = comm->failure ? comm->failure : comm->status) {
            comm->user = is_in_group(comm) ? comm->user : nullptr;
            return --depth, error;
        }
        /* NCCL skips an empty collective, and does not skip an empty message. */
        auto &operations = operations_of(comm);
        if (label.count || operation.is_message()) operations.push_back(operation);
    }
    return ncclGroupEnd();
}

} // namespace

bool doubles::is_in_group() { return depth > 0; }

bool doubles::is_in_group(ncclComm_t comm) {
    return std::any_of(group.begin(), group.end(), [&](auto &each) { return each.first == comm; });
}

void doubles::after_group(std::function<void()> body) {
    depth ? deferred.push_back(std::move(body)) : body();
}

extern "C" {

ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    REQUIRE(depth > 0, "ncclGroupEnd without ncclGroupStart");
    if (--depth) return ncclSuccess;
    for (const auto &body : std::exchange(deferred, {})) body();
    if (group.empty()) return ncclSuccess;
    std::vector<ncclComm_t> comms;
    bool has_work = false;
    for (const auto &[comm, operations] : group) {
        const Lock lock(state);
        if (!operations.empty()) check_group(operations), has_work = true;
        comms.push_back(comm);
    }
    count("groups", has_work);
    return perform(comms, [all = std::exchange(group, {})] { return connect_and_launch(all); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    static int next = PREMULTIPLIED_SUM;
    const Lock lock(state);
    claim(comm, __func__);
    count(__func__);
    REQUIRE(residence == ncclScalarHostImmediate, "a scalar on the device is not modelled");
    *op = ncclRedOp_t(++next);
    comm->operators[next].first = type;
    std::memcpy(&comm->operators[next].second, scalar, bytes_of(type));
    if (!is_in_group(comm)) comm->user = nullptr;
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    const Lock lock(state);
    claim(comm, __func__, false);
    count(__func__);
    REQUIRE(comm->operators.erase(op), "ncclRedOpDestroy has no such operator");
    if (!is_in_group(comm)) comm->user = nullptr;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return submit({__func__, comm, {}, input, output, {count, ALLREDUCE, type, op, 0}}, stream);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit({__func__, comm, {}, input, output, {count, REDUCE, type, op, root}}, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    const Label label{count, REDUCE_SCATTER, type, op, 0};
    return submit({__func__, comm, {}, input, output, label}, stream);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    return submit({__func__, comm, {}, input, output, {count, BROADCAST, type, 0, root}}, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit({__func__, comm, {}, input, output, {count, ALLGATHER, type, 0, 0}}, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit({__func__, comm, {}, input, nullptr, {count, SEND, type, 0, peer}}, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit({__func__, comm, {}, nullptr, output, {count, RECEIVE, type, 0, peer}}, stream);
}

/* As in NCCL, this is made of messages, and so connects every pair. */
ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    for (int peer = 0; peer < comm->size && count; ++peer) {
        const size_t offset = peer * count * bytes_of(type);
        ncclSend(static_cast<const char *>(input) + offset, count, type, peer, comm, stream);
        ncclRecv(static_cast<char *>(output) + offset, count, type, peer, comm, stream);
    }
    return ncclGroupEnd();
}
}
