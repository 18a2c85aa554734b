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
    /* One that no other producer's work holds up. */
    SideQueue take(const sycl::queue &theirs) {
        const size_t owner = std::hash<sycl::queue>{}(theirs);
        const std::lock_guard<std::mutex> lock(mutex);
        const auto found = std::find_if(spare.begin(), spare.end(), [&](const SideQueue &side) {
            return side.queue.get_context() == theirs.get_context() &&
                   side.queue.get_device() == theirs.get_device() &&
                   (side.owner == owner || is_over(side.end));
        });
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
        SideQueue side = forever<SideQueues>().take(queue);
        follow(side.queue, queue.ext_oneapi_submit_barrier());
        const alcoll_status status = guarded(activity, [&] { return body(side.queue); });
        side.end = side.queue.ext_oneapi_submit_barrier();
        follow(queue, side.end);
        forever<SideQueues>().give_back(side);
        return status;
    });
}

} // namespace alcoll
