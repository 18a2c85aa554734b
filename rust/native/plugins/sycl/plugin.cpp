/* The SYCL plugin: versions and devices. */
#include <sycl/sycl.hpp>
#include <vector>

#include "../common/exceptions.h"

using namespace alcoll;

namespace {

/* In the runtime's order, which is how DLPack numbers oneAPI devices. Never freed, because the
 * runtime may shut down before this library's destructors run. */
const std::vector<sycl::device> &devices() {
    static const auto *all = new std::vector<sycl::device>(sycl::device::get_devices());
    return *all;
}

alcoll_status versions(alcoll_versions *out) {
    *out = alcoll_versions{};
    /* The runtime has no call that gives its version; its file name fixes the major one. */
    out->built = __INTEL_LLVM_COMPILER;
    std::snprintf(out->text, sizeof out->text, "SYCL (libsycl.so.%d, built with icpx %d.%d.%d)",
                  __LIBSYCL_MAJOR_VERSION, out->built / 10000, out->built / 100 % 100,
                  out->built % 100);
    return ALCOLL_OK;
}

alcoll_status device_count(int32_t *count) {
    *count = 0;
    return guarded("listing SYCL devices", [&] {
        *count = static_cast<int32_t>(devices().size());
        return ALCOLL_OK;
    });
}

alcoll_status device(int32_t index, alcoll_device *out) {
    return guarded("describing a SYCL device", [&] {
        if (index < 0 || static_cast<size_t>(index) >= devices().size())
            return fail(ALCOLL_FAILED, "there is no SYCL device %d: this process sees %zu", index,
                        devices().size());
        const sycl::device &chosen = devices()[index];
        *out = alcoll_device{};
        out->memory_bytes = chosen.get_info<sycl::info::device::global_mem_size>();
        std::snprintf(out->name, sizeof out->name, "%s",
                      chosen.get_info<sycl::info::device::name>().c_str());
        if (chosen.has(sycl::aspect::ext_intel_pci_address))
            std::snprintf(out->pci_bus_id, sizeof out->pci_bus_id, "%s",
                          chosen.get_info<sycl::ext::intel::info::device::pci_address>().c_str());
        return ALCOLL_OK;
    });
}

alcoll_plugin table() {
    alcoll_plugin plugin{};
    plugin.abi_version = ALCOLL_ABI_VERSION;
    plugin.last_error = last_error;
    plugin.versions = versions;
    plugin.device_count = device_count;
    plugin.device = device;
    return plugin;
}

} // namespace

const alcoll_plugin *alcoll_plugin_entry(void) {
    static const alcoll_plugin plugin = table();
    return &plugin;
}
