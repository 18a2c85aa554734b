/* Copies, kernels and flags on a queue. */
#pragma once

#include "../kernels/all.h"
#include "flush.h"
#include "order.h"

namespace alcoll {

/* The runtime counts work-items in an int. Beyond this, a body's threads take several items. */
constexpr uint64_t MAX_THREADS = 1 << 30;
constexpr uint64_t GPU_GROUP = 256, CPU_THREADS_EACH = 4096;

/* Each work-item stands for some neighbouring threads of the body. */
template <class Body> struct Run {
    Body body;
    uint32_t threads, each;

    void operator()(sycl::nd_item<1> item) const {
        const uint32_t first = item.get_global_id(0) * each, end = least(first + each, threads);
        ALCOLL_ROLLED
        for (uint32_t thread = first; thread < end; ++thread) body(thread, threads);
    }
};

struct Launcher {
    sycl::queue &queue;

    /* A CPU gets groups of one work-item that reads memory in order. In larger groups it runs
     * work-items in vector lanes, which is eight times slower for bodies with this many branches. */
    template <class Body> alcoll_status operator()(const Body &body, uint64_t items) const {
        const sycl::device device = queue.get_device();
        const bool is_cpu = device.is_cpu();
        const uint64_t threads = least(items, MAX_THREADS), each = is_cpu ? CPU_THREADS_EACH : 1;
        const uint64_t widest = device.get_info<sycl::info::device::max_work_group_size>();
        const uint64_t group = is_cpu ? 1 : least(GPU_GROUP, widest);
        queue.parallel_for(sycl::nd_range<1>(divide_up(threads, each * group) * group, group),
                           Run<Body>{body, uint32_t(threads), uint32_t(each)});
        return ALCOLL_OK;
    }
};

inline alcoll_status copy(alcoll_stream stream, int32_t direction, const alcoll_segment *segments,
                          int32_t count) {
    return in_turn("copying", stream, [&](sycl::queue &queue) {
        const auto direct = [&](const alcoll_segment &segment) {
            if (segment.bytes == 0) return ALCOLL_OK;
            /* queue.memcpy takes a short cut, and passes a barrier that is behind a host task. */
            queue.submit([&](sycl::handler &handler) {
                handler.memcpy(segment.to, segment.from, segment.bytes);
            });
            return ALCOLL_OK;
        };
        if (direction == ALCOLL_ON_DEVICE)
            return launch_copy(segments, count, Launcher{queue}, direct);
        std::for_each(segments, segments + count, direct);
        return ALCOLL_OK;
    });
}

inline alcoll_status rearrange(alcoll_stream stream, const alcoll_view *view) {
    return in_turn("rearranging a view", stream,
                   [&](sycl::queue &queue) { return launch_rearrange(*view, Launcher{queue}); });
}

inline alcoll_status fold(alcoll_stream stream, const alcoll_fold *fold) {
    return in_turn("reducing", stream,
                   [&](sycl::queue &queue) { return launch_fold(*fold, Launcher{queue}); });
}

inline alcoll_status scale(alcoll_stream stream, const alcoll_scale *scale) {
    return in_turn("scaling", stream,
                   [&](sycl::queue &queue) { return launch_scale(*scale, Launcher{queue}); });
}

/* A kernel and not a fill, for the fence: the host reads the word without waiting for an event. */
struct Raise {
    uint32_t *flag;
    uint32_t value;

    void operator()() const {
        sycl::atomic_fence(sycl::memory_order::release, sycl::memory_scope::system);
        /* Atomics on host memory are an optional feature. */
        *static_cast<volatile uint32_t *>(flag) = value;
    }
};

inline alcoll_status flag_set(alcoll_stream stream, uint32_t *flag, uint32_t value) {
    return in_turn("setting a flag", stream, [&](sycl::queue &queue) {
        if (const alcoll_status status = forever<Queues>().health(queue)) return status;
        queue.single_task(Raise{flag, value});
        flush(queue);
        return ALCOLL_OK;
    });
}

} // namespace alcoll
