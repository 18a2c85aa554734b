/* A test double for libnccl_static.a, which no wheel ships.
 *
 * The real archive has a hidden weak stand-in for cudaUserObjectCreate that returns
 * cudaErrorStubLibrary. So has this one, and its ncclGetVersion fails if that is what it reaches.
 */
#include <stddef.h>

enum { STUB_LIBRARY = 34 };

const char *cudaGetErrorString(int code);

__attribute__((weak, visibility("hidden"))) int cudaUserObjectCreate(void *object, void *pointer,
                                                                     void *destroy, unsigned count,
                                                                     unsigned flags) {
    return STUB_LIBRARY;
}

/* As the real library has it, for whoever reads the version out of the file. */
__attribute__((used)) static const char banner[] = "NCCL version 2.28.9+cuda13.0";

int ncclGetVersion(int *version) {
    *version = 22809;
    return cudaUserObjectCreate(NULL, NULL, NULL, 0, 0) == STUB_LIBRARY;
}

const char *ncclGetErrorString(int result) { return cudaGetErrorString(STUB_LIBRARY); }

const char *ncclGetLastError(void *comm) { return ""; }

/* The rest only has to link. */
#define FAILS(name) int name(void) { return 1; }
FAILS(ncclGetUniqueId)
FAILS(ncclCommInitRank)
FAILS(ncclCommInitAll)
FAILS(ncclCommGetAsyncError)
FAILS(ncclCommCount)
FAILS(ncclCommFinalize)
FAILS(ncclCommDestroy)
FAILS(ncclCommAbort)
FAILS(ncclRedOpCreatePreMulSum)
FAILS(ncclGroupStart)
FAILS(ncclGroupEnd)
FAILS(ncclAllReduce)
FAILS(ncclReduce)
FAILS(ncclReduceScatter)
FAILS(ncclBroadcast)
FAILS(ncclAllGather)
FAILS(ncclSend)
FAILS(ncclRecv)
