/* The MPI plugin, compiled once for each ABI family. It names no library file, since one family
 * has several; the loader makes the right one's symbols global first. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "alcoll_plugin.h"

_Static_assert(sizeof(int) == sizeof(int32_t), "counts are passed as they are");

/* The standard ABI has no Fortran handles, but the same integers under another name. */
#if defined(MPI_ABI)
#define MPI_Comm_f2c MPI_Comm_fromint
#endif

/* Handles are integers in MPICH's family and pointers in the others. */
#define WRAP(handle) ((alcoll_handle)(handle))
#define UNWRAP(type, handle) ((type)(handle))

#define TRY(call)                                                                                 \
    do {                                                                                          \
        int code_ = (call);                                                                       \
        if (code_ != MPI_SUCCESS) return failed(#call, code_);                                    \
    } while (0)

static _Thread_local char error_text[MPI_MAX_ERROR_STRING + 64];

static alcoll_status failed(const char *call, int code) {
    char reason[MPI_MAX_ERROR_STRING] = "unknown error";
    int length;
    MPI_Error_string(code, reason, &length);
    snprintf(error_text, sizeof error_text, "%.*s: %s", (int)strcspn(call, "("), call, reason);
    return ALCOLL_FAILED;
}

static const char *last_error(void) { return error_text; }

static alcoll_status versions(alcoll_versions *out) {
    /* Libraries of one family differ in their limit for this text. */
    char text[MPI_MAX_LIBRARY_VERSION_STRING + 8192];
    int major, minor, length;
    TRY(MPI_Get_version(&major, &minor));
    TRY(MPI_Get_library_version(text, &length));
    *out = (alcoll_versions){.built = 100 * MPI_VERSION + MPI_SUBVERSION,
                             .running = 100 * major + minor};
    snprintf(out->text, sizeof out->text, "%.*s", (int)strcspn(text, ",\n"), text);
    return ALCOLL_OK;
}

static alcoll_status runtime(alcoll_runtime *out) {
    int level;
    *out = (alcoll_runtime){0};
    TRY(MPI_Initialized(&out->started));
    TRY(MPI_Finalized(&out->stopped));
    if (!out->started || out->stopped) return ALCOLL_OK;
    TRY(MPI_Query_thread(&level));
    TRY(MPI_Is_thread_main(&out->on_main_thread));
    out->threads = level == MPI_THREAD_MULTIPLE     ? ALCOLL_THREADS_ANY
                   : level == MPI_THREAD_SERIALIZED ? ALCOLL_THREADS_SERIALIZED
                                                    : ALCOLL_THREADS_MAIN;
    return ALCOLL_OK;
}

static alcoll_status start(void) {
    int level;
    TRY(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level));
    return ALCOLL_OK;
}

static alcoll_status stop(void) {
    TRY(MPI_Finalize());
    return ALCOLL_OK;
}

static alcoll_hook stop_hook;

static int call_stop_hook(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)value, (void)state;
    stop_hook();
    return MPI_SUCCESS;
}

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF. */
static alcoll_status before_stop(alcoll_hook hook) {
    int key;
    stop_hook = hook;
    TRY(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_stop_hook, &key, NULL));
    TRY(MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL));
    TRY(MPI_Comm_free_keyval(&key));
    return ALCOLL_OK;
}

static alcoll_status abort_job(int32_t exit_status) {
    TRY(MPI_Abort(MPI_COMM_WORLD, exit_status));
    return ALCOLL_OK;
}

static alcoll_status keep(MPI_Comm made, alcoll_handle *group) {
    TRY(MPI_Comm_set_errhandler(made, MPI_ERRORS_RETURN));
    *group = WRAP(made);
    return ALCOLL_OK;
}

static alcoll_status group_adopt(const int32_t *foreign, alcoll_handle *group) {
    MPI_Comm made;
    TRY(MPI_Comm_dup(foreign ? MPI_Comm_f2c(*foreign) : MPI_COMM_WORLD, &made));
    return keep(made, group);
}

static alcoll_status group_select(alcoll_handle parent, const int32_t *members, int32_t count,
                                  alcoll_handle *group) {
    /* Some libraries match this tag against the parent's messages; ours stay below it. */
    const int tag = 32767;
    MPI_Group all, chosen;
    MPI_Comm made;
    TRY(MPI_Comm_group(UNWRAP(MPI_Comm, parent), &all));
    TRY(MPI_Group_incl(all, count, members, &chosen));
    int code = MPI_Comm_create_group(UNWRAP(MPI_Comm, parent), chosen, tag, &made);
    MPI_Group_free(&chosen);
    MPI_Group_free(&all);
    return code == MPI_SUCCESS ? keep(made, group) : failed("MPI_Comm_create_group", code);
}

static alcoll_status group_local(alcoll_handle parent, alcoll_handle *group) {
    MPI_Comm made;
    TRY(MPI_Comm_split_type(UNWRAP(MPI_Comm, parent), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL,
                            &made));
    return keep(made, group);
}

static alcoll_status group_ranks(alcoll_handle group, alcoll_ranks *ranks) {
    TRY(MPI_Comm_rank(UNWRAP(MPI_Comm, group), &ranks->rank));
    TRY(MPI_Comm_size(UNWRAP(MPI_Comm, group), &ranks->size));
    return ALCOLL_OK;
}

static alcoll_status group_free(alcoll_handle group) {
    MPI_Comm comm = UNWRAP(MPI_Comm, group);
    TRY(MPI_Comm_free(&comm));
    return ALCOLL_OK;
}

static alcoll_status reduction_builtin(int32_t type, int32_t op, alcoll_reduction *out) {
    const MPI_Datatype types[] = {[ALCOLL_UINT8] = MPI_UNSIGNED_CHAR, [ALCOLL_INT32] = MPI_INT32_T,
                                  [ALCOLL_INT64] = MPI_INT64_T,      [ALCOLL_FLOAT32] = MPI_FLOAT,
                                  [ALCOLL_FLOAT64] = MPI_DOUBLE};
    const MPI_Op ops[] = {[ALCOLL_SUM] = MPI_SUM,   [ALCOLL_PROD] = MPI_PROD, [ALCOLL_MIN] = MPI_MIN,
                          [ALCOLL_MAX] = MPI_MAX,   [ALCOLL_BAND] = MPI_BAND, [ALCOLL_BOR] = MPI_BOR,
                          [ALCOLL_BXOR] = MPI_BXOR};
    *out = (alcoll_reduction){.type = WRAP(types[type]), .op = WRAP(ops[op])};
    return ALCOLL_OK;
}

static alcoll_status reduction_custom(int32_t element_bytes, alcoll_combine combine,
                                      int32_t commutes, alcoll_reduction *out) {
    MPI_Datatype type;
    MPI_Op op;
    TRY(MPI_Type_contiguous(element_bytes, MPI_BYTE, &type));
    TRY(MPI_Type_commit(&type));
    TRY(MPI_Op_create((MPI_User_function *)combine, commutes, &op));
    *out = (alcoll_reduction){.type = WRAP(type), .op = WRAP(op)};
    return ALCOLL_OK;
}

static alcoll_status begin(alcoll_handle group, const alcoll_transfer *t, alcoll_handle *out) {
    MPI_Comm comm = UNWRAP(MPI_Comm, group);
    MPI_Datatype type = UNWRAP(MPI_Datatype, t->reduction.type);
    MPI_Op op = UNWRAP(MPI_Op, t->reduction.op);
    const void *operand = t->input == t->output ? MPI_IN_PLACE : t->input;
    MPI_Request request;
    switch (t->kind) {
    case ALCOLL_ALLREDUCE:
        TRY(MPI_Iallreduce(operand, t->output, t->count, type, op, comm, &request));
        break;
    case ALCOLL_REDUCE:
        TRY(MPI_Ireduce(operand, t->output, t->count, type, op, t->peer, comm, &request));
        break;
    case ALCOLL_REDUCE_SCATTER:
        TRY(MPI_Ireduce_scatter(operand, t->output, t->counts, type, op, comm, &request));
        break;
    case ALCOLL_BROADCAST:
        TRY(MPI_Ibcast(t->output, t->count, MPI_BYTE, t->peer, comm, &request));
        break;
    case ALCOLL_ALLGATHER:
        TRY(MPI_Iallgather(t->input, t->count, MPI_BYTE, t->output, t->count, MPI_BYTE, comm,
                           &request));
        break;
    case ALCOLL_SEND:
        TRY(MPI_Isend(t->input, t->count, MPI_BYTE, t->peer, t->tag, comm, &request));
        break;
    case ALCOLL_RECEIVE:
        TRY(MPI_Irecv(t->output, t->count, MPI_BYTE, t->peer, t->tag, comm, &request));
        break;
    default:
        return failed("begin", MPI_ERR_ARG);
    }
    *out = WRAP(request);
    return ALCOLL_OK;
}

static alcoll_status test(alcoll_handle *handle) {
    MPI_Request request = UNWRAP(MPI_Request, *handle);
    int done;
    int code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    *handle = WRAP(request);
    if (code != MPI_SUCCESS) return failed("MPI_Test", code);
    return done ? ALCOLL_OK : ALCOLL_PENDING;
}

static alcoll_status probe(alcoll_handle group, int32_t tag, int32_t *peer) {
    MPI_Status status;
    int found;
    TRY(MPI_Iprobe(MPI_ANY_SOURCE, tag, UNWRAP(MPI_Comm, group), &found, &status));
    if (!found) return ALCOLL_PENDING;
    *peer = status.MPI_SOURCE;
    return ALCOLL_OK;
}

const alcoll_plugin *alcoll_plugin_entry(void) {
    static const alcoll_plugin plugin = {
        .abi_version = ALCOLL_ABI_VERSION,
        .last_error = last_error,
        .versions = versions,
        .runtime = runtime,
        .start = start,
        .stop = stop,
        .abort = abort_job,
        .group_adopt = group_adopt,
        .group_select = group_select,
        .group_local = group_local,
        .group_ranks = group_ranks,
        .group_free = group_free,
        .reduction_builtin = reduction_builtin,
        .reduction_custom = reduction_custom,
        .begin = begin,
        .test = test,
        .probe = probe,
        .before_stop = before_stop,
    };
    return &plugin;
}
