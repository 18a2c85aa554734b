/* Device and pinned memory. SYCL frees at once and not in a queue's order, so a block that is given
 * back waits in a cache, with the event that ends its use. */
#pragma once

#include <list>

#include "queues.h"

namespace alcoll {

constexpr size_t ALIGNMENT = 256;
/* Idle memory beyond this goes back to the runtime, at the first call after its use has ended. */
constexpr uint64_t KEPT_BYTES = 256 << 20;
constexpr size_t KEPT_BLOCKS = 256;

class Heap {
  public:
    alcoll_status allocate(sycl::queue &queue, uint64_t bytes, void **memory) {
        const sycl::context context = queue.get_context();
        const sycl::device device = queue.get_device();
        const uint64_t size = rounded(bytes);
        const std::lock_guard<std::mutex> lock(mutex);
        for (auto block = idle.rbegin(); block != idle.rend(); ++block) {
            if (block->size != size || block->context != context || block->device != device)
                continue;
            if (!is_over(block->freed)) {
                /* Another queue may be waiting for other ranks. */
                if (block->queue != &queue) continue;
                /* The address may since have come to name another queue. */
                follow(queue, block->freed);
            }
            *memory = block->memory;
            in_use.emplace(*memory, *block);
            idle_bytes -= size;
            idle.erase(std::next(block).base());
            return ALCOLL_OK;
        }
        trim(KEPT_BYTES);
        const auto fresh = [&] {
            return sycl::aligned_alloc_device(ALIGNMENT, size, device, context);
        };
        if (!(*memory = fresh())) {
            trim(0);
            *memory = fresh();
        }
        if (!*memory)
            return fail(ALCOLL_NO_MEMORY, "cannot allocate %zu bytes on the device", size_t(bytes));
        in_use.emplace(*memory, Block{*memory, size, context, device, {}, nullptr});
        return ALCOLL_OK;
    }

    alcoll_status free(sycl::queue &queue, void *memory) {
        const sycl::event freed = queue.ext_oneapi_submit_barrier();
        const std::lock_guard<std::mutex> lock(mutex);
        const auto found = in_use.find(memory);
        if (found == in_use.end())
            return fail(ALCOLL_FAILED, "%p is not allocated on this device", memory);
        /* Before this block counts, so that a loop over one large tensor reuses it. */
        trim(KEPT_BYTES);
        Block &block = idle.emplace_back(found->second);
        in_use.erase(found);
        block.freed = freed;
        block.queue = &queue;
        idle_bytes += block.size;
        return ALCOLL_OK;
    }

  private:
    struct Block {
        void *memory;
        uint64_t size;
        sycl::context context;
        sycl::device device;
        sycl::event freed;
        /* Only compared: it may be gone. */
        const sycl::queue *queue;
    };

    /* Eight sizes for each power of two: blocks are reused, and at most an eighth is wasted. */
    static uint64_t rounded(uint64_t bytes) {
        uint64_t step = ALIGNMENT;
        while (step < bytes / 16) step *= 2;
        return std::max(bytes, (bytes + step - 1) / step * step);
    }

    void trim(uint64_t kept_bytes) {
        auto block = idle.begin();
        while (block != idle.end() && (idle_bytes > kept_bytes || idle.size() > KEPT_BLOCKS)) {
            if (!is_over(block->freed)) {
                ++block;
                continue;
            }
            sycl::free(block->memory, block->context);
            idle_bytes -= block->size;
            block = idle.erase(block);
        }
    }

    std::mutex mutex;
    std::unordered_map<void *, Block> in_use;
    /* Oldest first. */
    std::list<Block> idle;
    uint64_t idle_bytes = 0;
};

inline alcoll_status memory_allocate(alcoll_stream stream, uint64_t bytes, void **memory) {
    *memory = nullptr;
    return on_queue("allocating device memory", stream, [&](sycl::queue &queue) {
        return bytes ? forever<Heap>().allocate(queue, bytes, memory) : ALCOLL_OK;
    });
}

inline alcoll_status memory_free(alcoll_stream stream, void *memory) {
    return on_queue("freeing device memory", stream, [&](sycl::queue &queue) {
        return memory ? forever<Heap>().free(queue, memory) : ALCOLL_OK;
    });
}

inline alcoll_status pinned_allocate(alcoll_stream stream, uint64_t bytes, void **memory) {
    return on_queue("allocating pinned memory", stream, [&](sycl::queue &queue) {
        /* The memory would go with its context. */
        forever<Queues>().number(queue.get_context());
        *memory = sycl::aligned_alloc_host(ALIGNMENT, bytes, queue);
        if (*memory || bytes == 0) return ALCOLL_OK;
        return fail(ALCOLL_NO_MEMORY, "cannot pin %zu bytes of host memory", size_t(bytes));
    });
}

} // namespace alcoll
