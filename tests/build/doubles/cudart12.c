/* A test double for CUDA 12's runtime and driver in one, with a single device that runs nothing.
 *
 * It saves the fat binary that a plugin registers to the file that DOUBLE_FATBIN names, and prints
 * the name of each kernel that is loaded or launched. The test adds the functions that only succeed.
 */
#include <cuda_runtime_api.h>
#include <fatbinary_section.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_KERNELS = 256 };

static struct {
    const void *key;
    const char *name;
} kernels[MAX_KERNELS];
static int count, is_complete;
static void *module;

void **__cudaRegisterFatBinary(const __fatBinC_Wrapper_t *wrapper) {
    if (wrapper->magic != FATBINC_MAGIC || wrapper->version != FATBINC_VERSION) abort();
    if ((uintptr_t)wrapper->data % 8) abort();
    /* A header of two words, of which the second counts the bytes that follow. */
    FILE *file = fopen(getenv("DOUBLE_FATBIN"), "wb");
    fwrite(wrapper->data, 1, 16 + wrapper->data[1], file);
    fclose(file);
    return &module;
}

void __cudaRegisterFunction(void **handle, const void *key, char *function, const char *name) {
    if (handle != &module || is_complete || count == MAX_KERNELS) abort();
    kernels[count].key = key;
    kernels[count++].name = name;
}

void __cudaRegisterFatBinaryEnd(void **handle) { is_complete = handle == &module; }

static cudaError_t use(const char *verb, const void *key) {
    for (int index = 0; is_complete && index < count; ++index)
        if (kernels[index].key == key) {
            printf("%s %s\n", verb, kernels[index].name);
            return cudaSuccess;
        }
    abort();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *key) {
    return use("load", key);
}

cudaError_t cudaLaunchKernel(const void *key, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
    return use("launch", key);
}

cudaError_t cudaGetDeviceCount(int *devices) {
    *devices = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = 0;
    return cudaSuccess;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &module;
    return 0;
}

int cuCtxGetCurrent(void **context) { return cuDevicePrimaryCtxRetain(context, 0); }
