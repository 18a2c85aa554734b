/* The double of the runtime API: errors, versions and devices. */
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <string>
#include <utility>

#include "runtime.h"

using namespace doubles;

static thread_local cudaError_t last_error;

cudaError_t doubles::fail(cudaError_t code) { return last_error = code; }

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
    properties->major = 9;
    properties->warpSize = 32;
    properties->multiProcessorCount = 4;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->unifiedAddressing = 1;
    properties->pciBusID = bus_of(device);
    properties->uuid.bytes[15] = bus_of(device);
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
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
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

cudaError_t cudaDeviceSynchronize() {
    forbid_in_capture(__func__);
    return synchronize_device(current_device()), cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
    if (!*function) *function = dlsym(RTLD_DEFAULT, name);
    if (result)
        *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}
}
