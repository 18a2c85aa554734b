/* The double of the runtime API: copies and fills. */
#include <cstring>
#include <link.h>

#include "runtime.h"

using namespace doubles;

namespace {

/* dladdr would search the library's symbols too, and torch has very many. */
bool is_in_torch(void *code) {
    const auto check = [](dl_phdr_info *library, size_t, void *address) {
        if (!std::strstr(library->dlpi_name, "/torch/lib/")) return 0;
        const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - library->dlpi_addr;
        for (int index = 0; index < library->dlpi_phnum; ++index)
            if (offset - library->dlpi_phdr[index].p_vaddr < library->dlpi_phdr[index].p_memsz)
                return 1;
        return 0;
    };
    return dl_iterate_phdr(check, code);
}

constexpr const char *COPY = "cudaMemcpyAsync";

/* CUDA stages an upload before the call returns, and makes the host wait for a download. */
void copy_pageable(Stream &stream, void *to, const void *from, size_t bytes) {
    if (!is_device(to))
        return finish(stream, [=](Stream &on) {
            std::memcpy(to, touch(on, from, bytes, READ, COPY), bytes);
        });
    const std::shared_ptr<char[]> staged(new char[bytes]);
    std::memcpy(staged.get(), from, bytes);
    enqueue(stream, [=](Stream &on) {
        std::memcpy(touch(on, to, bytes, WRITE, COPY), staged.get(), bytes);
    });
}

void copy(Stream &stream, void *to, const void *from, size_t bytes) {
    enqueue(stream, [=](Stream &on) {
        const char *source = touch(on, from, bytes, READ, COPY);
        std::memcpy(touch(on, to, bytes, WRITE, COPY), source, bytes);
    });
}

} // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
    Stream &stream = own_stream(handle, "cudaMemcpyAsync");
    if (bytes == 0) return cudaSuccess;
    const int actual = 2 * is_device(from) + is_device(to);
    REQUIRE(kind == cudaMemcpyDefault || kind == actual, "a copy of kind %d is called kind %d",
            actual, kind);
    REQUIRE(!overlap(to, bytes, from, bytes), "the ends of a copy overlap");
    bool is_own = false, is_pageable = false;
    for (const void *end : {static_cast<const void *>(to), from}) {
        const Extent extent = extent_of(end);
        is_pageable |= !is_device(end) && !extent.start;
        is_own |= is_device(end) && (extent.device == stream.device || !extent.start);
    }
    /* Such a copy can block, which torch's users ask for and alcoll's do not. */
    REQUIRE(!is_pageable || is_in_torch(__builtin_return_address(0)),
            "cudaMemcpyAsync uses pageable memory");
    REQUIRE(is_own, "a copy on device %d has no end there", stream.device);
    return (is_pageable ? copy_pageable : copy)(stream, to, from, bytes), cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes,
                                cudaStream_t handle) {
    if (bytes) copy(own_stream(handle, __func__), to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t handle) {
    if (bytes == 0) return cudaSuccess;
    enqueue(own_stream(handle, __func__), [=](Stream &on) {
        std::memset(touch(on, to, bytes, WRITE, "cudaMemsetAsync"), value, bytes);
    });
    return cudaSuccess;
}
}
