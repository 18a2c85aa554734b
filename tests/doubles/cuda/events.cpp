/* The double of the runtime API: streams and events. */
#include "runtime.h"

using namespace doubles;

struct CUevent_st {
    int device;
    Mark mark;
};

namespace {

auto &events = *new std::set<cudaEvent_t>;

CUevent_st &event_at(cudaEvent_t event) {
    REQUIRE(events.count(event), "%p is no event", event);
    return *event;
}

Mark mark_of(cudaEvent_t event) {
    const Lock lock(state);
    return event_at(event).mark;
}

} // namespace

extern "C" {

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

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    REQUIRE(flags == cudaEventRecordDefault, "external events are not modelled");
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    forbid_in_capture(__func__);
    if (const Mark mark = mark_of(event)) synchronize(mark);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    const Lock lock(state);
    const Mark first = mark_of(start), last = mark_of(end);
    if (!first || !last) return fail(cudaErrorInvalidResourceHandle);
    if (!first->reached || !last->reached) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(last->when - first->when).count();
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    return enqueue(stream_of(stream), [=](Stream &) { function(data); }), cudaSuccess;
}

/* For tests. */
int double_event_count() {
    const Lock lock(state);
    return events.size();
}
}
