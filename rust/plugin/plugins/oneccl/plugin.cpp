/* The oneCCL plugin: communicators. Built with SYCL by icpx, and for host memory by any
 * compiler. */
#include <oneapi/ccl.hpp>

#include "../common/table.h"
#include "host.h"
#include "signals.h"
#ifdef CCL_ENABLE_SYCL
#include "queues.h"
#endif

using namespace alcoll;

namespace {

#ifdef CCL_ENABLE_SYCL
constexpr const char *MEMORY = "host and SYCL memory";
#else
constexpr const char *MEMORY = "host memory only";
#endif

constexpr int32_t version_code(int major, int minor, int update) {
    return major * 10000 + minor * 100 + update;
}

alcoll_status versions(alcoll_versions *out) {
    return guarded("ccl::get_library_version", [&] {
        const ccl::library_version loaded = ccl::get_library_version();
        *out = alcoll_versions{};
        out->built = version_code(CCL_MAJOR_VERSION, CCL_MINOR_VERSION, CCL_UPDATE_VERSION);
        out->running = version_code(loaded.major, loaded.minor, loaded.update);
        std::snprintf(out->text, sizeof out->text, "oneCCL %u.%u.%u (%s)", loaded.major,
                      loaded.minor, loaded.update, MEMORY);
        return ALCOLL_OK;
    });
}

alcoll_status start() {
    const BlockedSignals blocked;
    return guarded("starting oneCCL", [] { return start_runtime(), ALCOLL_OK; });
}

alcoll_status comm_token(alcoll_token *out) {
    const BlockedSignals blocked;
    return guarded("starting oneCCL", [&] {
        start_runtime();
        const Token token = Stores::open();
        std::memcpy(out, &token, sizeof token);
        return ALCOLL_OK;
    });
}

alcoll_status comm_join(alcoll_stream like, const alcoll_token *bytes, alcoll_ranks ranks,
                        alcoll_handle *handle) {
    const BlockedSignals blocked;
    return guarded("starting oneCCL", [&] {
        start_runtime();
        Token token;
        std::memcpy(&token, bytes, sizeof token);
        VendorComm *comm;
        if (like.device < 0) {
            comm = new VendorComm(token, ranks, [ranks](const Store &store) {
                return ccl::create_communicator(ranks.size, ranks.rank, store);
            });
        } else {
#ifdef CCL_ENABLE_SYCL
            comm = join_on_queue(token, ranks, like);
#else
            return fail(ALCOLL_FAILED, "the oneCCL plugin was built for %s", MEMORY);
#endif
        }
        *handle = reinterpret_cast<alcoll_handle>(comm);
        return ALCOLL_OK;
    });
}

alcoll_status comm_state(alcoll_handle handle) { return as_comm(handle).state(); }

alcoll_status comm_free(alcoll_handle handle, int32_t abort) {
    return guarded("freeing a communicator", [&] {
        std::unique_ptr<VendorComm>(&as_comm(handle))->close(abort);
        return ALCOLL_OK;
    });
}

} // namespace

const alcoll_plugin *alcoll_plugin_entry(void) {
    return table([](alcoll_plugin &plugin) {
        plugin.versions = versions;
        plugin.start = start;
        plugin.comm_token = comm_token;
        plugin.comm_join = comm_join;
        plugin.comm_state = comm_state;
        plugin.comm_free = comm_free;
        plugin.comm_begin = comm_begin;
        plugin.comm_exchange = comm_exchange;
        plugin.test = test;
#ifdef CCL_ENABLE_SYCL
        plugin.comm_launch = comm_launch;
#endif
    });
}
