/* The one interface between alcoll and a vendor library.
 *
 * A plugin exports only alcoll_plugin_entry. It translates these calls into the vendor's and holds
 * no logic of its own. A function that it does not offer is NULL. No exception may cross.
 * src/abi.rs mirrors this file, and a test holds the two against each other.
 */
#ifndef ALCOLL_PLUGIN_H
#define ALCOLL_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Plugins ship in the wheel with their loader, so the version must match exactly. */
#define ALCOLL_ABI_VERSION 3

typedef int32_t alcoll_status;
#define ALCOLL_OK 0
/* A request or event has not completed yet. */
#define ALCOLL_PENDING 1
/* After the following, last_error says more. */
#define ALCOLL_FAILED 2
#define ALCOLL_NO_DRIVER 3
#define ALCOLL_STUB_DRIVER 4
#define ALCOLL_OLD_DRIVER 5
#define ALCOLL_NO_MEMORY 6

/* The vendor's own handle, whether that is a pointer or an integer. */
typedef uintptr_t alcoll_handle;

typedef struct alcoll_versions {
    /* The vendor's version codes, such as 13000 for CUDA or 22809 for NCCL; 0 where there is
     * none. */
    int32_t built;
    int32_t running;
    int32_t driver;
    /* The loaded library's name and version, as people write them. */
    char text[244];
} alcoll_versions;

typedef struct alcoll_device {
    uint64_t memory_bytes;
    char name[256];
    /* Empty if the device has none. */
    char pci_bus_id[32];
} alcoll_device;

/* Element types and operators, numbered as in core. A library is given only those that it has. */
#define ALCOLL_BOOL 0
#define ALCOLL_INT8 1
#define ALCOLL_INT16 2
#define ALCOLL_INT32 3
#define ALCOLL_INT64 4
#define ALCOLL_UINT8 5
#define ALCOLL_UINT16 6
#define ALCOLL_UINT32 7
#define ALCOLL_UINT64 8
#define ALCOLL_FLOAT16 9
#define ALCOLL_BFLOAT16 10
#define ALCOLL_FLOAT32 11
#define ALCOLL_FLOAT64 12
#define ALCOLL_COMPLEX64 13
#define ALCOLL_COMPLEX128 14

#define ALCOLL_SUM 0
#define ALCOLL_AVG 1
#define ALCOLL_MIN 2
#define ALCOLL_MAX 3
#define ALCOLL_PROD 4
#define ALCOLL_BAND 5
#define ALCOLL_BOR 6
#define ALCOLL_BXOR 7

/* An element type with an operator. */
typedef struct alcoll_reduction {
    alcoll_handle type;
    alcoll_handle op;
} alcoll_reduction;

/* right[i] = left[i] op right[i]. The last argument is the library's and is ignored. */
typedef void (*alcoll_combine)(void *left, void *right, int32_t *count, void *unused);

typedef void (*alcoll_hook)(void);

/* Which threads may call the library. */
#define ALCOLL_THREADS_MAIN 0
#define ALCOLL_THREADS_SERIALIZED 1
#define ALCOLL_THREADS_ANY 2

typedef struct alcoll_runtime {
    int32_t started;
    int32_t stopped;
    /* These are filled only while the library runs. */
    int32_t threads;
    int32_t on_main_thread;
} alcoll_runtime;

typedef struct alcoll_ranks {
    int32_t rank;
    int32_t size;
} alcoll_ranks;

#define ALCOLL_ALLREDUCE 0
#define ALCOLL_REDUCE 1
#define ALCOLL_REDUCE_SCATTER 2
#define ALCOLL_BROADCAST 3
#define ALCOLL_ALLGATHER 4
#define ALCOLL_SEND 5
#define ALCOLL_RECEIVE 6

/* One non-blocking operation. What it points to must last until it has completed. */
typedef struct alcoll_transfer {
    int32_t kind;
    /* The root, or the other end of a message. */
    int32_t peer;
    int32_t tag;
    /* Elements in a reduction, else bytes. */
    int32_t count;
    /* Equal to output for a reduction in place. A broadcast has only an output. */
    const void *input;
    void *output;
    /* Elements for each rank, in a reduce-scatter. */
    const int32_t *counts;
    alcoll_reduction reduction;
} alcoll_transfer;

/* A stream with its device, which the handle of a default stream does not tell. */
typedef struct alcoll_stream {
    alcoll_handle handle;
    int32_t device;
} alcoll_stream;

/* The host's end of a copy is pinned memory. */
#define ALCOLL_ON_DEVICE 0
#define ALCOLL_TO_HOST 1
#define ALCOLL_FROM_HOST 2

/* A copy between two ranges that do not overlap. */
typedef struct alcoll_segment {
    const void *from;
    void *to;
    uint64_t bytes;
} alcoll_segment;

#define ALCOLL_MAX_AXES 32

/* A strided view and its row-major form. The view is runs of contiguous bytes. */
typedef struct alcoll_view {
    /* The first run; strides may be negative or zero. */
    void *data;
    void *packed;
    uint64_t run_bytes;
    /* For each axis outside a run, innermost first. Strides are in bytes. */
    const uint64_t *lengths;
    const int64_t *strides;
    int32_t axes;
    /* 0 copies the view to packed, and 1 the other way. */
    int32_t unpack;
    /* Whether the view holds negated or conjugated values. Only then is type read. */
    int32_t negated;
    int32_t conjugated;
    int32_t type;
} alcoll_view;

/* output[i] = the reduction of element i of each source, in order, with the bits of core's
 * Kernel::fold. Source s starts at input + s * stride bytes. output may be any one source. */
typedef struct alcoll_fold {
    const void *input;
    void *output;
    uint64_t stride;
    uint64_t count;
    int32_t sources;
    int32_t type;
    int32_t op;
} alcoll_fold;

/* output[i] = input[i] / divisor * factor, in float64 for that type and else in float32, rounded
 * once more to output_type. The types are floats: equal, or one of them is float32 and the other
 * has 16 bits. Equal types may share their memory. */
typedef struct alcoll_scale {
    const void *input;
    void *output;
    uint64_t count;
    double divisor;
    double factor;
    int32_t input_type;
    int32_t output_type;
} alcoll_scale;

/* What the ranks of a communicator must share before they join it. */
typedef struct alcoll_token {
    char bytes[256];
} alcoll_token;

/* One operation of a communicator, with the arguments of NCCL's function of that name. AVG divides
 * each input by the least power of two that is not below the number of ranks, and sums. */
typedef struct alcoll_operation {
    alcoll_handle comm;
    alcoll_stream stream;
    const void *input;
    void *output;
    /* Elements; for each rank in an allgather or a reduce-scatter. */
    uint64_t count;
    int32_t kind;
    /* The root, or the other end of a message. */
    int32_t peer;
    int32_t type;
    int32_t op;
} alcoll_operation;

typedef struct alcoll_plugin {
    uint32_t abi_version;
    /* Why this thread's last call failed. Valid until its next call. */
    const char *(*last_error)(void);
    /* Works without a driver, a device or a launcher. */
    alcoll_status (*versions)(alcoll_versions *versions);

    /* Devices. A call leaves the thread's current device as it was. */
    alcoll_status (*device_count)(int32_t *count);
    alcoll_status (*device)(int32_t index, alcoll_device *device);
    /* Comes before any of the calls below, and loads the kernels: loading one at its first launch
     * can wait for all streams, some of which wait for other ranks. */
    alcoll_status (*device_open)(int32_t index);
    /* Lets peer reach what memory_allocate gives on device, if the hardware can. */
    alcoll_status (*device_share)(int32_t device, int32_t peer);

    /* Streams. No call waits for a stream or disturbs a graph capture, on whichever thread. */
    /* Makes a stream of high priority on the device of like, which waits for no other. */
    alcoll_status (*stream_create)(alcoll_stream like, alcoll_handle *stream);
    /* Whether the stream records into a graph. */
    alcoll_status (*stream_capturing)(alcoll_stream stream, int32_t *capturing);
    /* Makes later work on the stream wait for the event. */
    alcoll_status (*stream_wait)(alcoll_stream stream, alcoll_handle event);
    /* Makes an event that completes with the work that is on the stream now. */
    alcoll_status (*event_record)(alcoll_stream stream, alcoll_handle *event);
    alcoll_status (*event_destroy)(int32_t device, alcoll_handle event);
    /* The stream stores value in a pinned word, after all that it has written so far. */
    alcoll_status (*flag_set)(alcoll_stream stream, uint32_t *flag, uint32_t value);
    /* The stream waits until (int32_t)(*flag - value) >= 0, for a pinned word that the host sets.
     * Where this is NULL, streams never wait for other ranks; a thread does. */
    alcoll_status (*flag_await)(alcoll_stream stream, const uint32_t *flag, uint32_t value);

    /* Device memory, aligned to 256 bytes, which exists between these two points of the stream. */
    alcoll_status (*memory_allocate)(alcoll_stream stream, uint64_t bytes, void **memory);
    alcoll_status (*memory_free)(alcoll_stream stream, void *memory);
    /* Host memory that the stream's device reaches at the same address. It is never freed. */
    alcoll_status (*pinned_allocate)(alcoll_stream stream, uint64_t bytes, void **memory);

    /* Work on a stream. Typed pointers are aligned to their element, or to a complex one's half. */
    alcoll_status (*copy)(alcoll_stream stream, int32_t direction, const alcoll_segment *segments,
                          int32_t count);
    alcoll_status (*rearrange)(alcoll_stream stream, const alcoll_view *view);
    alcoll_status (*fold)(alcoll_stream stream, const alcoll_fold *fold);
    alcoll_status (*scale)(alcoll_stream stream, const alcoll_scale *scale);

    /* Communicators of a library that works on streams. Any thread may call one, but only
     * one at a time. After join or launch, nothing but state or free may be called until state
     * gives OK. */
    alcoll_status (*comm_token)(alcoll_token *token);
    /* Returns without waiting for the other ranks. */
    alcoll_status (*comm_join)(alcoll_stream like, const alcoll_token *token, alcoll_ranks ranks,
                               alcoll_handle *comm);
    /* All ranks of a communicator in this process, one for each device. This blocks. */
    alcoll_status (*comm_local)(const int32_t *devices, int32_t count, alcoll_handle *comms);
    /* Pending while the last call is not yet on its stream; a failure also if work there has
     * failed. Makes no call that another thread can hold up. */
    alcoll_status (*comm_state)(alcoll_handle comm);
    /* Starts the operations as one group. It may block while it connects to other ranks. */
    alcoll_status (*comm_launch)(const alcoll_operation *operations, int32_t count);
    /* Frees a communicator whose work has ended, or with abort one in any state. Its work then
     * ends, and may leave garbage on any rank. Both may block. */
    alcoll_status (*comm_free)(alcoll_handle comm, int32_t abort);

    /* The life of a library that spans processes. start and stop may block. */
    alcoll_status (*runtime)(alcoll_runtime *runtime);
    alcoll_status (*start)(void);
    alcoll_status (*stop)(void);
    /* Ends every process of the job. */
    alcoll_status (*abort)(int32_t exit_status);

    /* Communicators. The calls that make one may block until all its ranks have made them. */
    /* A private copy of the world, or of the communicator whose portable handle is given. */
    alcoll_status (*group_adopt)(const int32_t *foreign, alcoll_handle *group);
    alcoll_status (*group_select)(alcoll_handle parent, const int32_t *members, int32_t count,
                                  alcoll_handle *group);
    /* The ranks of parent that share this one's host. */
    alcoll_status (*group_local)(alcoll_handle parent, alcoll_handle *group);
    alcoll_status (*group_ranks)(alcoll_handle group, alcoll_ranks *ranks);
    alcoll_status (*group_free)(alcoll_handle group);

    alcoll_status (*reduction_builtin)(int32_t type, int32_t op, alcoll_reduction *reduction);
    alcoll_status (*reduction_custom)(int32_t element_bytes, alcoll_combine combine,
                                      int32_t commutes, alcoll_reduction *reduction);

    alcoll_status (*begin)(alcoll_handle group, const alcoll_transfer *transfer,
                           alcoll_handle *request);
    /* Ends the request unless it is pending. */
    alcoll_status (*test)(alcoll_handle *request);
    /* Pending unless a message with the tag has arrived, whose sender is then given. */
    alcoll_status (*probe)(alcoll_handle group, int32_t tag, int32_t *peer);

    /* For a runtime whose streams know their device and may have any context: that device, and a
     * number that is equal for streams which can share memory and events. */
    alcoll_status (*stream_locate)(alcoll_handle stream, int32_t *device, alcoll_handle *context);

    /* Collectives on host memory, in a communicator joined with a device of -1. They run in the
     * order begun, and each gives a request for test. An exchange has a segment for each rank in both
     * lists, with from in sends and to in receives. The data must last until the request has
     * ended. */
    alcoll_status (*comm_begin)(const alcoll_operation *operation, alcoll_handle *request);
    alcoll_status (*comm_exchange)(alcoll_handle comm, const alcoll_segment *sends,
                                   const alcoll_segment *receives, alcoll_handle *request);

    /* Has hook called when anyone stops the library, which then still works. Call it once. */
    alcoll_status (*before_stop)(alcoll_hook hook);
} alcoll_plugin;

__attribute__((visibility("default"))) const alcoll_plugin *alcoll_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
