/* The double of the runtime API: device memory, pinned memory and pools. */
#include "runtime.h"

using namespace doubles;

struct CUmemPoolHandle_st : Pool {};

static bool has_room(int device, size_t bytes) {
    return bytes <= free_bytes(device) && !mutated("no memory");
}

extern "C" {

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

/* Like CUDA's, these two wait for the whole device. */
cudaError_t cudaFree(void *memory) {
    forbid_in_capture(__func__);
    const int device = current_device();
    if (!memory) return cudaSuccess;
    REQUIRE(is_device(memory), "cudaFree of %p, which is not on a device", memory);
    const Extent extent = extent_of(memory);
    synchronize_device(extent.start ? extent.device : device);
    return free_now(memory), cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    forbid_in_capture(__func__);
    if (!memory) return cudaSuccess;
    REQUIRE(!is_device(memory), "cudaFreeHost of %p, which is on a device", memory);
    synchronize_device(current_device());
    return free_now(memory), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    const Extent extent = extent_of(address);
    *attributes = {};
    if (!extent.start) return attributes->device = cudaInvalidDeviceId, cudaSuccess;
    const bool is_pinned = extent.device == PINNED;
    attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = is_pinned ? 0 : extent.device;
    attributes->devicePointer = const_cast<void *>(address);
    if (is_pinned) attributes->hostPointer = attributes->devicePointer;
    return cudaSuccess;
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
}
