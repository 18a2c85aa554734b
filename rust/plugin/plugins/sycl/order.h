/* Puts work in a queue's order, also if the queue has none. */
#pragma once

#include <list>

#include "queues.h"

namespace alcoll {

/* A queue of ours that works for a producer's out-of-order one. Intel's CPU runtime stops for good
 * if such a queue is released just as a kernel on it ends, and the producer decides when. */
struct SideQueue {
    sycl::queue &queue;
    /* The hash of the producer's queue, which may be gone. */
    size_t owner;
    sycl::event end;
};

class SideQueues {
  public:
    /* The producer's own if it has one, so that it learns of a failure there. Otherwise one that
     * no other producer's work holds up or has broken. */
    SideQueue take(const sycl::queue &theirs) {
        const size_t owner = std::hash<sycl::queue>{}(theirs);
        const std::lock_guard<std::mutex> lock(mutex);
        const auto is_own = [&](const SideQueue &side) { return side.owner == owner; };
        const auto is_free = [&](const SideQueue &side) {
            return side.queue.get_context() == theirs.get_context() &&
                   side.queue.get_device() == theirs.get_device() && is_over(side.end) &&
                   forever<Queues>().health(side.queue) == ALCOLL_OK;
        };
        auto found = std::find_if(spare.begin(), spare.end(), is_own);
        if (found == spare.end()) found = std::find_if(spare.begin(), spare.end(), is_free);
        if (found == spare.end()) return {forever<Queues>().create(theirs), owner, {}};
        const SideQueue taken{found->queue, owner, {}};
        spare.erase(found);
        return taken;
    }

    void give_back(const SideQueue &side) {
        const std::lock_guard<std::mutex> lock(mutex);
        spare.push_front(side);
    }

  private:
    std::mutex mutex;
    std::list<SideQueue> spare;
};

/* What body submits runs after the queue's earlier work and before its later work. */
template <class Body> alcoll_status in_turn(const char *activity, alcoll_stream stream, Body body) {
    return on_queue(activity, stream, [&](sycl::queue &queue) {
        if (queue.is_in_order()) return body(queue);
        /* The side queue would join the recording, and stay in it. */
        if (is_recording(queue)) return fail(ALCOLL_FAILED, "a SYCL graph cannot record a call");
        SideQueue side = forever<SideQueues>().take(queue);
        const alcoll_status status = guarded(activity, [&] {
            follow(side.queue, queue.ext_oneapi_submit_barrier());
            return body(side.queue);
        });
        /* If these throw, nobody knows when the side queue is idle, so it is not used again. */
        side.end = side.queue.ext_oneapi_submit_barrier();
        follow(queue, side.end);
        forever<SideQueues>().give_back(side);
        return status;
    });
}

} // namespace alcoll
