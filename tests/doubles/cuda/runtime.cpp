/* The double of the runtime API, less the kernels. */
#include <cstdio>
#include <cstring>
#include <cuda_runtime_api.h>
#include <set>
#include <utility>

#include "double.h"

using namespace doubles;

struct CUevent_st {
    int device;
    Mark mark;
};
struct CUmemPoolHandle_st : Pool {};
struct CUgraph_st {
    std::shared_ptr<const Graph> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

auto &events = *new std::set<cudaEvent_t>;
thread_local cudaError_t last_error;

cudaError_t fail(cudaError_t code) { return last_error = code; }

bool exists(int device) { return device >= 0 && device < device_count(); }

bool has_room(int device, size_t bytes) {
    return bytes <= free_bytes(device) && !mutated("no memory");
}

CUevent_st &event_at(cudaEvent_t event) {
    REQUIRE(events.count(event), "%p is no event", event);
    return *event;
}

Stream &own_stream(cudaStream_t handle, const char *call) {
    Stream &stream = stream_of(handle);
    REQUIRE(stream.device == current_device(), "%s on a stream of device %d while %d is current",
            call, stream.device, current_device());
    return stream;
}

} // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char *cudaGetErrorName(cudaError_t code) {
    return code == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation"
           : code == cudaErrorInvalidDevice  ? "cudaErrorInvalidDevice"
                                             : "cudaErrorUnknown";
}

const char *cudaGetErrorString(cudaError_t code) {
    return code == cudaErrorMemoryAllocation ? "out of memory"
           : code == cudaErrorInvalidDevice  ? "invalid device ordinal"
                                             : "unknown error";
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
    return (*count = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) { return *device = selected_device(), cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    return exists(device) ? (select_device(device), cudaSuccess) : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    *properties = {};
    std::strcpy(properties->name, "Test double of a GPU");
    properties->totalGlobalMem = DEVICE_BYTES;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    std::snprintf(text, length, "0000:%02X:00.0", bus_of(device));
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = 4; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrMemoryPoolsSupported: *value = setting("DOUBLE_POOLS", 1); break;
    default: violation("device attribute %d is not modelled", attribute);
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    if (!exists(device) || !exists(peer)) return fail(cudaErrorInvalidDevice);
    return *can = device != peer && setting("DOUBLE_PEER_ACCESS", 1), cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
    return enable_peer(current_device(), peer), cudaSuccess;
}

/* Streams and events. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    current_device();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return *stream = create_stream(flags != cudaStreamNonBlocking), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    forbid_in_capture("cudaStreamQuery");
    return is_idle(stream_of(stream)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    forbid_in_capture("cudaStreamSynchronize");
    return synchronize(record(stream_of(stream))), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    const Lock lock(state);
    return events.insert(*event = new CUevent_st{current_device(), nullptr}), cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    const Lock lock(state);
    current_device();
    delete &event_at(event);
    return events.erase(event), cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    const Lock lock(state);
    Stream &stream = stream_of(handle);
    REQUIRE(event_at(event).device == stream.device, "an event is recorded on another device");
    return event->mark = record(stream), cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    forbid_in_capture("cudaEventQuery");
    const Lock lock(state);
    const Mark &mark = event_at(event).mark;
    REQUIRE(!mark || !mark->capture, "the host queries a captured event");
    return !mark || mark->reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    const Lock lock(state);
    REQUIRE(event_at(event).mark, "a stream waits for an event that was never recorded");
    if (!mutated("no waits")) wait(stream_of(stream), event->mark);
    return cudaSuccess;
}

/* Graphs. */

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return *mode = cudaStreamCaptureMode(exchange_capture_mode(*mode)), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status) {
    const Lock lock(state);
    Stream &stream = stream_of(handle);
    if (is_barred(stream)) return fail(cudaErrorStreamCaptureImplicit);
    *status = stream.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return begin_capture(stream_of(stream), mode), cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = new CUgraph_st{std::make_shared<Graph>(end_capture(stream_of(stream)))};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    return *ready = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    enqueue_in(ready->work->sequences, stream_of(stream), [graph = ready->work](Stream &on) {
        for (const Work &work : graph->work) work(on);
    });
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) { return delete ready, cudaSuccess; }

/* Memory. */

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    forbid_in_capture("cudaHostAlloc");
    current_device();
    return (*memory = allocate_pinned(bytes)) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) {
    REQUIRE(!is_device(host) && extent_of(host).start, "%p is not pinned", host);
    return *device = host, cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    forbid_in_capture("cudaMalloc");
    if (!has_room(current_device(), bytes)) return fail(cudaErrorMemoryAllocation);
    count("cudaMalloc");
    return *memory = bytes ? allocate_now(current_device(), bytes) : nullptr, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return *free = free_bytes(current_device()), *total = DEVICE_BYTES, cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *properties) {
    forbid_in_capture("cudaMemPoolCreate");
    REQUIRE(setting("DOUBLE_POOLS", 1), "cudaMemPoolCreate on a device with no pools");
    REQUIRE(properties->allocType == cudaMemAllocationTypePinned &&
                properties->location.type == cudaMemLocationTypeDevice &&
                exists(properties->location.id),
            "a pool's properties name no device");
    return *pool = new CUmemPoolHandle_st{{properties->location.id}}, cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) { return cudaSuccess; }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc *list, size_t count) {
    const Lock lock(state);
    if (!setting("DOUBLE_PEER_ACCESS", 1)) return fail(cudaErrorInvalidDevice);
    for (size_t index = 0; index < count; ++index) pool->peers.set(list[index].location.id);
    return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void **memory, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t handle) {
    Stream &stream = own_stream(handle, "cudaMallocFromPoolAsync");
    if (!stream.capture) forbid_in_capture("cudaMallocFromPoolAsync");
    if (!has_room(pool->device, bytes)) return fail(cudaErrorMemoryAllocation);
    count("cudaMallocAsync");
    return *memory = bytes ? allocate_on(stream, bytes, pool) : nullptr, cudaSuccess;
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t handle) {
    Stream &stream = own_stream(handle, "cudaFreeAsync");
    if (!stream.capture) forbid_in_capture("cudaFreeAsync");
    if (memory) free_on(stream, memory);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
    Stream &stream = own_stream(handle, "cudaMemcpyAsync");
    if (bytes == 0) return cudaSuccess;
    const int actual = 2 * is_device(from) + is_device(to);
    REQUIRE(kind == cudaMemcpyDefault || kind == actual, "a copy of kind %d is called kind %d",
            actual, kind);
    REQUIRE(!overlap(to, bytes, from, bytes), "the ends of a copy overlap");
    bool is_own = false;
    for (const void *end : {static_cast<const void *>(to), from}) {
        const Extent extent = extent_of(end);
        REQUIRE(is_device(end) || extent.start, "cudaMemcpyAsync uses pageable memory");
        is_own |= is_device(end) && (extent.device == stream.device || !extent.start);
    }
    REQUIRE(is_own, "a copy on device %d has no end there", stream.device);
    enqueue(stream, [=](Stream &on) {
        const char *source = touch(on, from, bytes, READ, "cudaMemcpyAsync");
        std::memcpy(touch(on, to, bytes, WRITE, "cudaMemcpyAsync"), source, bytes);
    });
    return cudaSuccess;
}

/* For tests. */
int double_event_count() {
    const Lock lock(state);
    return events.size();
}
}
