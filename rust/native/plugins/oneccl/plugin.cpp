/* The oneCCL plugin: versions. Built with SYCL by icpx, and for host memory by any compiler. */
#include <oneapi/ccl.hpp>

#include "../common/exceptions.h"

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

alcoll_plugin table() {
    alcoll_plugin plugin{};
    plugin.abi_version = ALCOLL_ABI_VERSION;
    plugin.last_error = last_error;
    plugin.versions = versions;
    return plugin;
}

} // namespace

const alcoll_plugin *alcoll_plugin_entry(void) {
    static const alcoll_plugin plugin = table();
    return &plugin;
}
