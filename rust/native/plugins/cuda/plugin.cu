/* The CUDA plugin: devices, streams and events. */
#include "../common/cudart.h"
#include "context.h"

using namespace alcoll;

namespace {

cudaStream_t as_stream(alcoll_handle handle) { return reinterpret_cast<cudaStream_t>(handle); }
cudaEvent_t as_event(alcoll_handle handle) { return reinterpret_cast<cudaEvent_t>(handle); }

alcoll_status versions(alcoll_versions *out) {
    *out = alcoll_versions{};
    out->built = CUDART_VERSION;
    out->driver = driver_version();
    /* Before CUDA 12 this call needs a driver. */
    if (cudaRuntimeGetVersion(&out->running) != cudaSuccess) {
        cudaGetLastError();
        out->running = 0;
    }
    const int shown = out->running ? out->running : out->built;
    std::snprintf(out->text, sizeof out->text, "CUDA %d.%d", cuda_major(shown), cuda_minor(shown));
    return ALCOLL_OK;
}

alcoll_status stream_create(int32_t index, alcoll_handle *stream) {
    return on_device(index, [&]() -> alcoll_status {
        cudaStream_t made;
        /* A blocking stream would take turns with all work on the default stream. */
        CUDA_TRY(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
        *stream = reinterpret_cast<alcoll_handle>(made);
        return ALCOLL_OK;
    });
}

alcoll_status stream_destroy(alcoll_handle stream) {
    return on_any_device([&]() -> alcoll_status {
        CUDA_TRY(cudaStreamDestroy(as_stream(stream)));
        return ALCOLL_OK;
    });
}

alcoll_status stream_wait(alcoll_handle stream, alcoll_handle event) {
    return on_any_device([&]() -> alcoll_status {
        CUDA_TRY(cudaStreamWaitEvent(as_stream(stream), as_event(event), 0));
        return ALCOLL_OK;
    });
}

alcoll_status event_record(int32_t index, alcoll_handle stream, alcoll_handle *event) {
    return on_device(index, [&]() -> alcoll_status {
        cudaEvent_t made;
        CUDA_TRY(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
        if (const cudaError_t code = cudaEventRecord(made, as_stream(stream))) {
            cudaEventDestroy(made);
            return cuda_failed("cudaEventRecord", code);
        }
        *event = reinterpret_cast<alcoll_handle>(made);
        return ALCOLL_OK;
    });
}

alcoll_status event_query(alcoll_handle event) {
    return on_any_device([&]() -> alcoll_status {
        const cudaError_t code = cudaEventQuery(as_event(event));
        if (code == cudaErrorNotReady) return ALCOLL_PENDING;
        return code == cudaSuccess ? ALCOLL_OK : cuda_failed("cudaEventQuery", code);
    });
}

alcoll_status event_destroy(alcoll_handle event) {
    return on_any_device([&]() -> alcoll_status {
        CUDA_TRY(cudaEventDestroy(as_event(event)));
        return ALCOLL_OK;
    });
}

alcoll_plugin table() {
    alcoll_plugin plugin{};
    plugin.abi_version = ALCOLL_ABI_VERSION;
    plugin.last_error = last_error;
    plugin.versions = versions;
    plugin.device_count = device_count;
    plugin.device = device;
    plugin.stream_create = stream_create;
    plugin.stream_destroy = stream_destroy;
    plugin.stream_wait = stream_wait;
    plugin.event_record = event_record;
    plugin.event_query = event_query;
    plugin.event_destroy = event_destroy;
    return plugin;
}

} // namespace

const alcoll_plugin *alcoll_plugin_entry(void) {
    static const alcoll_plugin plugin = table();
    return &plugin;
}
