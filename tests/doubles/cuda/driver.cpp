/* The double of the driver API: devices, the context stack, and waits on pinned words. */
#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda.h>
#include <iterator>
#include <sys/resource.h>
#include <thread>
#include <unistd.h>

#include "double.h"

struct CUctx_st {
    std::atomic<bool> made;
};

namespace doubles {
namespace {

CUctx_st contexts[MAX_DEVICES];
/* No destructor: torch's static destructors call CUDA after those of thread-local objects. */
thread_local struct {
    CUcontext items[64];
    size_t depth;

    size_t size() const { return depth; }
    bool empty() const { return !depth; }
    CUcontext back() const { return items[depth - 1]; }
    void pop_back() { --depth; }
    void push_back(CUcontext context) {
        REQUIRE(depth < std::size(items), "contexts are pushed and not popped");
        items[depth++] = context;
    }
} stack;
std::atomic<const char *> mutation{""};

CUcontext retain(int device) {
    REQUIRE(device >= 0 && device < device_count(), "there is no device %d", device);
    contexts[device].made = true;
    return &contexts[device];
}

uint32_t *flag_at(CUdeviceptr address, const char *call) {
    auto *flag = reinterpret_cast<uint32_t *>(address);
    REQUIRE(!stack.empty(), "%s on a thread with no context", call);
    REQUIRE(address % 4 == 0 && !is_device(flag) && extent_of(flag).start,
            "%s on %p, which is no aligned word of pinned memory", call, flag);
    return flag;
}

} // namespace

std::recursive_mutex &state = *new std::recursive_mutex;

void violation(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    std::fprintf(stderr, "CUDA double: %s\n", text);
    const rlimit none{};
    setrlimit(RLIMIT_CORE, &none);
    std::abort();
}

long setting(const char *name, long otherwise) {
    const char *text = std::getenv(name);
    return text ? std::atol(text) : otherwise;
}

bool mutated(const char *name) { return std::strcmp(mutation, name) == 0; }

void spawn(std::function<void()> body) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGABRT}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    std::thread(std::move(body)).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

int device_count() {
    static const int count = std::min<long>(setting("DOUBLE_DEVICES", 12), MAX_DEVICES);
    return count;
}

int bus_of(int device) {
    static const int first = setting("DOUBLE_FIRST_BUS", 1);
    return first + device;
}

int selected_device() { return stack.empty() ? 0 : stack.back() - contexts; }

int current_device() {
    if (stack.empty()) select_device(0);
    return selected_device();
}

void select_device(int device) {
    if (!stack.empty()) stack.pop_back();
    stack.push_back(retain(device));
}

} // namespace doubles

using namespace doubles;

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return index >= 0 && index < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = retain(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = contexts[device].made;
    return CUDA_SUCCESS;
}

/* The double's errors end the process, so it has nothing to log. */
CUresult cuLogsRegisterCallback(CUlogsCallback, void *, CUlogsCallbackHandle *) {
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = stack.empty() ? nullptr : stack.back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *device = static_cast<CUdevice>(stack.back() - contexts);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context >= contexts && context < contexts + MAX_DEVICES, "pushed no context");
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(!stack.empty(), "popped a context that was never pushed");
    if (context) *context = stack.back();
    stack.pop_back();
    return CUDA_SUCCESS;
}

/* What `alcoll doctor` makes its tensor with, on the legacy stream. */

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *address = reinterpret_cast<CUdeviceptr>(allocate_now(selected_device(), bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32(CUdeviceptr address, unsigned value, size_t count) {
    enqueue(stream_of(nullptr), [=](Stream &on) {
        char *to = touch(on, reinterpret_cast<void *>(address), 4 * count, WRITE, "cuMemsetD32");
        std::fill_n(reinterpret_cast<unsigned *>(to), count, value);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    finish(stream_of(nullptr), [=](Stream &on) {
        std::memcpy(to, touch(on, reinterpret_cast<void *>(from), bytes, READ, "cuMemcpyDtoH"), bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    return synchronize_device(selected_device()), CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
    uint32_t *flag = flag_at(address, "cuStreamWriteValue32");
    REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT, "a flag is set with no memory barrier");
    enqueue(stream_of(stream), [=](Stream &) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); });
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
    const uint32_t *flag = flag_at(address, "cuStreamWaitValue32");
    REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ, "only CU_STREAM_WAIT_VALUE_GEQ is modelled");
    enqueue(stream_of(stream), [=](Stream &on) {
        for (int pause = 20; int32_t(__atomic_load_n(flag, __ATOMIC_ACQUIRE) - value) < 0;) {
            usleep(pause);
            pause = std::min(pause + pause / 4, 2000);
        }
        /* The host may have waited for anything before it set the word. */
        on.clock.host = tick();
    });
    return CUDA_SUCCESS;
}

/* For tests. */

void double_mutate(const char *name) { mutation = strdup(name); }

int double_context_depth() { return stack.size(); }

int double_has_context(int device) { return contexts[device].made; }
}
