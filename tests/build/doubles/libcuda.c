/* A test double for the NVIDIA driver that can only say what it is.
 *
 * With DRIVER_VERSION it is a driver of that version. Without, it is like the toolkit's stub, whose
 * every function returns CUDA_ERROR_STUB_LIBRARY.
 */
#ifdef DRIVER_VERSION
#define RESULT 0
#else
#define RESULT 34
#endif

int cuInit(unsigned flags) { return RESULT; }

int cuDriverGetVersion(int *version) {
#ifdef DRIVER_VERSION
    *version = DRIVER_VERSION;
#endif
    return RESULT;
}

#ifndef DRIVER_VERSION
int cuGetProcAddress(void) { return RESULT; }
int cuGetProcAddress_v2(void) { return RESULT; }
#endif
