/* What the process has asked of the double, and how much device memory it holds. */
#include <algorithm>
#include <map>
#include <string>

#include "double.h"

using namespace doubles;

namespace {

auto &counters = *new std::map<std::string, long>;
size_t in_use[MAX_DEVICES], total, peak;

} // namespace

void doubles::count(const char *name, long by) {
    const Lock lock(state);
    counters[name] += by;
}

void doubles::charge(int device, ptrdiff_t bytes) {
    const Lock lock(state);
    in_use[device] += bytes;
    peak = std::max(peak, total += bytes);
}

size_t doubles::free_bytes(int device) {
    const Lock lock(state);
    return DEVICE_BYTES - std::min(DEVICE_BYTES, in_use[device]);
}

/* For tests. */
extern "C" {

long double_counter(const char *name) {
    const Lock lock(state);
    return counters[name];
}

size_t double_device_bytes() {
    const Lock lock(state);
    return total;
}

size_t double_peak_bytes(int reset) {
    const Lock lock(state);
    const size_t before = peak;
    if (reset) peak = total;
    return before;
}
}
