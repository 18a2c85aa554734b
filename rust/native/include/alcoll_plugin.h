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
#define ALCOLL_ABI_VERSION 1

typedef int32_t alcoll_status;
#define ALCOLL_OK 0
/* A request or event has not completed yet. */
#define ALCOLL_PENDING 1
/* After the following, last_error says more. */
#define ALCOLL_FAILED 2
#define ALCOLL_NO_DRIVER 3
#define ALCOLL_STUB_DRIVER 4
#define ALCOLL_OLD_DRIVER 5

/* The vendor's own handle, whether that is a pointer or an integer. */
typedef uintptr_t alcoll_handle;

typedef struct alcoll_versions {
    /* The vendor's version codes, such as 13000 for CUDA or 22809 for NCCL; 0 where there is none. */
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

/* Element types and operators that a library reduces itself. */
#define ALCOLL_BYTE 0
#define ALCOLL_INT32 1
#define ALCOLL_INT64 2
#define ALCOLL_FLOAT32 3
#define ALCOLL_FLOAT64 4
#define ALCOLL_SUM 0
#define ALCOLL_PROD 1
#define ALCOLL_MIN 2
#define ALCOLL_MAX 3
#define ALCOLL_BAND 4
#define ALCOLL_BOR 5
#define ALCOLL_BXOR 6

/* An element type with an operator. */
typedef struct alcoll_reduction {
    alcoll_handle type;
    alcoll_handle op;
} alcoll_reduction;

/* right[i] = left[i] op right[i]. The last argument is the library's and is ignored. */
typedef void (*alcoll_combine)(void *left, void *right, int32_t *count, void *unused);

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

/* A receive from whichever rank sends. */
#define ALCOLL_ANY_RANK (-1)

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
    /* Orders the operation on a device; 0 for host memory. */
    alcoll_handle stream;
} alcoll_transfer;

typedef struct alcoll_plugin {
    uint32_t abi_version;
    /* Why this thread's last call failed. Valid until its next call. */
    const char *(*last_error)(void);
    /* Works without a driver, a device or a launcher. */
    alcoll_status (*versions)(alcoll_versions *versions);

    /* Devices. A call leaves the thread's current device as it was. */
    alcoll_status (*device_count)(int32_t *count);
    alcoll_status (*device)(int32_t index, alcoll_device *device);
    alcoll_status (*stream_create)(int32_t device, alcoll_handle *stream);
    alcoll_status (*stream_destroy)(alcoll_handle stream);
    /* Makes later work on the stream wait for the event, without blocking the host. */
    alcoll_status (*stream_wait)(alcoll_handle stream, alcoll_handle event);
    /* Makes an event that completes with the work that is on the stream now. */
    alcoll_status (*event_record)(int32_t device, alcoll_handle stream, alcoll_handle *event);
    alcoll_status (*event_query)(alcoll_handle event);
    alcoll_status (*event_destroy)(alcoll_handle event);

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
    /* Ends the request unless it is pending. For a receive, peer becomes the sender. */
    alcoll_status (*test)(alcoll_handle *request, int32_t *peer);
    /* Asks that a receive end without a message. It must still be tested. */
    alcoll_status (*cancel)(alcoll_handle request);
} alcoll_plugin;

__attribute__((visibility("default"))) const alcoll_plugin *alcoll_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
