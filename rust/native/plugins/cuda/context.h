/* Runs a call in a device's context and puts the thread's own back.
 *
 * cudaSetDevice cannot do that: since CUDA 12 it makes a context at once, so going back to the
 * default device would cost every rank several hundred MiB on GPU 0. The driver's context stack
 * has no such effect, and cudart follows it.
 */
#pragma once

#include <atomic>
#include <cuda.h>
#include <dlfcn.h>

#include "../common/cudart.h"

namespace alcoll {

/* Looked up by name, because linking libcuda would keep the plugin from loading without it. */
struct Driver {
    decltype(&cuDeviceGet) device;
    decltype(&cuDevicePrimaryCtxRetain) retain;
    decltype(&cuCtxGetCurrent) current;
    decltype(&cuCtxPushCurrent_v2) push;
    decltype(&cuCtxPopCurrent_v2) pop;
    bool complete;

    template <typename Function> static bool find(void *library, const char *name, Function &out) {
        out = reinterpret_cast<Function>(dlsym(library, name));
        return out != nullptr;
    }

    Driver() {
        void *library = dlopen("libcuda.so.1", RTLD_NOW);
        complete = library && find(library, "cuDeviceGet", device) &&
                   find(library, "cuDevicePrimaryCtxRetain", retain) &&
                   find(library, "cuCtxGetCurrent", current) &&
                   find(library, "cuCtxPushCurrent_v2", push) &&
                   find(library, "cuCtxPopCurrent_v2", pop);
    }
};

inline const Driver &driver() {
    static const Driver functions;
    return functions;
}

constexpr int MAX_DEVICES = 256;
/* Retained for the life of the process, as cudart does. */
inline std::atomic<CUcontext> primary_contexts[MAX_DEVICES];
inline std::atomic<CUcontext> latest_context;

inline alcoll_status driver_failed(const char *call, CUresult code) {
    /* The runtime's error codes have the driver's numbers. */
    return cuda_failed(call, static_cast<cudaError_t>(code));
}

inline alcoll_status retain_context(int32_t index) {
    int32_t count;
    if (const alcoll_status status = device_count(&count)) return status;
    if (index < 0 || index >= count || index >= MAX_DEVICES)
        return fail(ALCOLL_FAILED, "there is no CUDA device %d: this process sees %d", index, count);
    if (!driver().complete)
        return fail(ALCOLL_FAILED, "libcuda.so.1 lacks the functions that manage contexts");
    CUdevice handle;
    CUcontext context;
    if (const CUresult code = driver().device(&handle, index))
        return driver_failed("cuDeviceGet", code);
    if (const CUresult code = driver().retain(&context, handle))
        return driver_failed("cuDevicePrimaryCtxRetain", code);
    latest_context = context;
    primary_contexts[index] = context;
    return ALCOLL_OK;
}

template <typename Body> alcoll_status in_context(CUcontext context, Body body) {
    if (const CUresult code = driver().push(context))
        return driver_failed("cuCtxPushCurrent", code);
    const alcoll_status status = body();
    driver().pop(&context);
    return status;
}

template <typename Body> alcoll_status on_device(int32_t index, Body body) {
    if (index < 0 || index >= MAX_DEVICES || !primary_contexts[index])
        if (const alcoll_status status = retain_context(index)) return status;
    return in_context(primary_contexts[index], body);
}

/* For calls whose handles know their device. On a thread with no context, cudart would make one
 * on GPU 0, so the call borrows one that exists. */
template <typename Body> alcoll_status on_any_device(Body body) {
    CUcontext current = nullptr, spare = latest_context;
    if (spare && driver().current(&current) == CUDA_SUCCESS && !current)
        return in_context(spare, body);
    return body();
}

} // namespace alcoll
