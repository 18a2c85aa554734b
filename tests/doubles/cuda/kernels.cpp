/* Takes nvcc's registrations and launches, and runs each kernel's body on its stream's thread. */
#include <algorithm>
#include <cstdlib>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <map>
#include <string>
#include <unistd.h>

#include "bodies.h"
#include "double.h"

using namespace doubles;

namespace {

/* Few enough to be quick, and no divisor of a warp. */
constexpr size_t THREADS = 3;
constexpr int64_t CYCLES_PER_US = 2000;

struct Kernel {
    /* torch registers tens of thousands, so a name is demangled at its first use. */
    const char *mangled;
    std::string name;
    const Body *body = nullptr;
    Devices loaded;
};

struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

/* The bytes of one allocation that the running kernel has read and written. A caching allocator
 * puts other tensors between a kernel's own, so they are kept by block of such an allocator's. */
struct Footprint {
    static constexpr uintptr_t BLOCK = 512;
    struct Part {
        uint16_t low = BLOCK, high = 0;
    };

    uintptr_t start, end, shadow;
    std::vector<Part> parts[2] = {};

    void add(uintptr_t from, uintptr_t to, Use use) {
        for (from -= start, to -= start; from < to; from += BLOCK - from % BLOCK) {
            if (parts[use].size() <= from / BLOCK) parts[use].resize(from / BLOCK + 1);
            Part &part = parts[use][from / BLOCK];
            part.low = std::min<uintptr_t>(part.low, from % BLOCK);
            part.high = std::max<uintptr_t>(part.high, std::min(BLOCK, from % BLOCK + to - from));
        }
    }

    /* Visits the device address and length of each run of neighbouring blocks. */
    template <typename Visit> void each_run(Use use, Visit visit) const {
        const std::vector<Part> &all = parts[use];
        for (size_t block = 0; block < all.size(); ++block) {
            if (!all[block].high) continue;
            const uintptr_t from = block * BLOCK + all[block].low;
            while (block + 1 < all.size() && all[block + 1].high) ++block;
            visit(reinterpret_cast<void *>(start - shadow + from),
                  block * BLOCK + all[block].high - from);
        }
    }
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

/* The one kernel of torch's that runs here: that of torch.cuda._sleep. */
bool is_sleep(const Kernel &kernel) { return kernel.name.ends_with("::spin_kernel(long)"); }

Kernel &kernel_at(const void *function) {
    const auto found = kernels.find(function);
    REQUIRE(found != kernels.end(), "%p is no kernel", function);
    Kernel &kernel = found->second;
    if (kernel.name.empty()) kernel.name = demangled(kernel.mangled);
    if (is_sleep(kernel)) return kernel;
    for (const Body *body = BODIES; !kernel.body && body->mangled; ++body)
        if (kernel.name.find("run<" + demangled(body->mangled) + ">(") != std::string::npos)
            kernel.body = body;
    REQUIRE(kernel.body, "neither ALCOLL_KERNELS nor aten.cpp stands in for %s",
            kernel.name.c_str());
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
    found->add(address, address + bytes, use);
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
        for (const Use use : {READ, WRITE})
            each.each_run(use, [&](const void *first, size_t bytes) {
                touch(on, first, bytes, use, running.name);
                REQUIRE(reaches(on.device, first), "%s on device %d uses another device's memory",
                        running.name, on.device);
            });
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
    kernels[function].mangled = name;
}

void __cudaRegisterVar(void **, char *, char *, const char *, int, size_t, int, int) {}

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
    count("kernel launches");
    if (is_sleep(kernel)) {
        const int64_t cycles = *static_cast<int64_t *>(arguments[0]);
        return enqueue(stream, [=](Stream &) { usleep(cycles / CYCLES_PER_US); }), cudaSuccess;
    }
    REQUIRE(kernel.loaded[stream.device],
            "%s is loaded at its first launch, which can wait for every stream", name);
    REQUIRE(grid.x - 1 < INT32_MAX && block.x - 1 < 1024 && !shared &&
                grid.y * grid.z * block.y * block.z == 1 && kernel.body->bytes <= 4096,
            "%s has an invalid launch of %u blocks of %u threads", name, grid.x, block.x);
    std::vector<uint64_t> words((kernel.body->bytes + 7) / 8);
    __builtin_memcpy(words.data(), arguments[0], kernel.body->bytes);
    for (uint64_t &word : words)
        if (is_device(reinterpret_cast<void *>(word))) word += SHADOW;
    enqueue(stream, [&kernel, words](Stream &on) { execute(on, kernel, words); });
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
}
