/* Takes nvcc's registrations and launches, and runs each kernel's body on its stream's thread. */
#include <algorithm>
#include <cstdlib>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <map>
#include <string>

#include "bodies.h"
#include "double.h"

using namespace doubles;

namespace {

/* Few enough to be quick, and no divisor of a warp. */
constexpr size_t THREADS = 3;

struct Kernel {
    std::string name;
    const Body *body = nullptr;
    Devices loaded;
};

struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

/* The bytes of one allocation that the running kernel has read and written. */
struct Footprint {
    uintptr_t start, end, shadow;
    uintptr_t low[2] = {~uintptr_t{0}, ~uintptr_t{0}}, high[2] = {};
};

auto &kernels = *new std::map<const void *, Kernel>;
thread_local Configuration configuration;

/* One kernel runs at a time, so that the hooks need no thread-local storage. */
std::mutex turn;
struct {
    const char *name;
    uintptr_t body, body_bytes, frame;
    std::vector<Footprint> footprints;
} &running = *new std::remove_reference_t<decltype(running)>;

/* Without spaces, which the demangler puts between closing brackets. */
std::string demangled(const char *name) {
    char *text = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
    std::string plain = text ? text : name;
    std::free(text);
    std::erase(plain, ' ');
    return plain;
}

Kernel &kernel_at(const void *function) {
    const auto found = kernels.find(function);
    REQUIRE(found != kernels.end(), "%p is no kernel", function);
    Kernel &kernel = found->second;
    for (const Body *body = BODIES; !kernel.body && body->mangled; ++body)
        if (kernel.name.find("run<" + demangled(body->mangled) + ">(") != std::string::npos)
            kernel.body = body;
    REQUIRE(kernel.body, "ALCOLL_KERNELS lacks the body of %s", kernel.name.c_str());
    return kernel;
}

/* Null for the constants that the host compiler has put beside the code. */
__attribute__((noinline)) Footprint *discover(uintptr_t address) {
    const uintptr_t shadow = is_device(reinterpret_cast<void *>(address - SHADOW)) ? SHADOW : 0;
    const Extent extent = extent_of(reinterpret_cast<void *>(address - shadow));
    Dl_info library;
    if (!extent.start && dladdr(reinterpret_cast<void *>(address), &library)) return nullptr;
    REQUIRE(extent.start, "%s uses %s", running.name,
            shadow ? "memory after its free, or out of bounds" : "pageable memory");
    const uintptr_t start = reinterpret_cast<uintptr_t>(extent.start) + shadow;
    return &running.footprints.emplace_back(Footprint{start, start + extent.bytes, shadow});
}

inline void observe(uintptr_t address, size_t bytes, Use use) {
    constexpr uintptr_t FRAMES = 1 << 16;
    if (running.frame - address < FRAMES || address - running.body < running.body_bytes) return;
    Footprint *found = nullptr;
    for (Footprint &each : running.footprints)
        if (each.start <= address && address < each.end) found = &each;
    if (!found && !(found = discover(address))) return;
    REQUIRE(address + bytes <= found->end, "%s is out of bounds", running.name);
    found->low[use] = std::min(found->low[use], address);
    found->high[use] = std::max(found->high[use], address + bytes);
}

void execute(Stream &on, const Kernel &kernel, const std::vector<uint64_t> &words) {
    const std::lock_guard lock(turn);
    running.name = kernel.name.c_str();
    running.body = reinterpret_cast<uintptr_t>(words.data());
    running.body_bytes = kernel.body->bytes;
    running.frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
    running.footprints.clear();
    for (size_t thread = THREADS; thread--;) kernel.body->run(words.data(), thread, THREADS);
    for (const Footprint &each : running.footprints)
        for (const Use use : {READ, WRITE}) {
            if (!each.high[use]) continue;
            const void *first = reinterpret_cast<void *>(each.low[use] - each.shadow);
            touch(on, first, each.high[use] - each.low[use], use, running.name);
            REQUIRE(reaches(on.device, first), "%s on device %d uses another device's memory",
                    running.name, on.device);
        }
}

} // namespace

extern "C" {

#define HOOK __attribute__((visibility("hidden"))) void
#define HOOKS(bytes)                                                                              \
    HOOK __asan_load##bytes##_noabort(void *at) { observe(uintptr_t(at), bytes, READ); }          \
    HOOK __asan_store##bytes##_noabort(void *at) { observe(uintptr_t(at), bytes, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK __asan_loadN_noabort(void *at, long bytes) { observe(uintptr_t(at), bytes, READ); }
HOOK __asan_storeN_noabort(void *at, long bytes) { observe(uintptr_t(at), bytes, WRITE); }
HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const void *) {}
HOOK __asan_after_dynamic_init() {}
HOOK __ubsan_handle_type_mismatch_v1_abort(void *, void *at) {
    violation("%s uses the misaligned address %p", running.name, at);
}

void **__cudaRegisterFatBinary(void *) { return new void *; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **handle) { delete handle; }
char __cudaInitModule(void **) { return 1; }

void __cudaRegisterFunction(void **, const char *function, char *, const char *name, int, uint3 *,
                            uint3 *, dim3 *, dim3 *, int *) {
    const Lock lock(state);
    kernels[function].name = demangled(name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configuration = {grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared = configuration.shared;
    *static_cast<cudaStream_t *>(stream) = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
    *kernel = static_cast<cudaKernel_t>(const_cast<void *>(function));
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *function) {
    const Lock lock(state);
    kernel_at(function).loaded.set(current_device());
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t handle) {
    const Lock lock(state);
    const Kernel &kernel = kernel_at(function);
    const char *name = kernel.name.c_str();
    Stream &stream = stream_of(handle);
    REQUIRE(stream.device == current_device(), "%s is launched on another device's stream", name);
    REQUIRE(kernel.loaded[stream.device],
            "%s is loaded at its first launch, which can wait for every stream", name);
    REQUIRE(grid.x - 1 < INT32_MAX && block.x - 1 < 1024 && !shared &&
                grid.y * grid.z * block.y * block.z == 1 && kernel.body->bytes <= 4096,
            "%s has an invalid launch of %u blocks of %u threads", name, grid.x, block.x);
    std::vector<uint64_t> words((kernel.body->bytes + 7) / 8);
    __builtin_memcpy(words.data(), arguments[0], kernel.body->bytes);
    for (uint64_t &word : words)
        if (is_device(reinterpret_cast<void *>(word))) word += SHADOW;
    count("kernel launches");
    enqueue(stream, [&kernel, words](Stream &on) { execute(on, kernel, words); });
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
}
