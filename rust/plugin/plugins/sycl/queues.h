/* Queues as streams. A handle is the address of a sycl::queue, which may be a producer's: out of
 * order, and in any context. */
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "devices.h"
#include "runtimes.h"

namespace alcoll {

/* A queue of ours. Without a handler, an asynchronous error would terminate the process. */
class OwnQueue {
  public:
    OwnQueue(const sycl::context &context, const sycl::device &device)
        : queue(context, device, [this](const sycl::exception_list &errors) { keep(errors); },
                {sycl::property::queue::in_order{}}) {}

    sycl::queue queue;

    /* The failure lasts, since later work would read what the failed work never wrote. */
    alcoll_status health() {
        queue.throw_asynchronous();
        const std::lock_guard<std::mutex> lock(mutex);
        return failure.empty() ? ALCOLL_OK : fail(ALCOLL_FAILED, "%s", failure.c_str());
    }

  private:
    void keep(const sycl::exception_list &errors) {
        const std::lock_guard<std::mutex> lock(mutex);
        if (!failure.empty() || errors.size() == 0) return;
        guarded("earlier work on the device failed",
                [&]() -> alcoll_status { std::rethrow_exception(*errors.begin()); });
        failure = last_error();
    }

    std::mutex mutex;
    std::string failure;
};

class Queues {
  public:
    sycl::queue &create(const sycl::queue &like) {
        const std::lock_guard<std::mutex> lock(mutex);
        return add(like.get_context(), like.get_device());
    }

    /* A handle of 0 stands for one queue in the default context of the device. */
    sycl::queue &of(alcoll_stream stream) {
        if (stream.handle) return *reinterpret_cast<sycl::queue *>(stream.handle);
        const sycl::device &device = device_at(stream.device);
        const std::lock_guard<std::mutex> lock(mutex);
        sycl::queue *&known = defaults[stream.device];
        if (!known) known = &add(sycl::queue(device).get_context(), device);
        return *known;
    }

    /* A producer's errors are for its own handler. */
    alcoll_status health(const sycl::queue &queue) {
        std::unique_lock<std::mutex> lock(mutex);
        const auto found = own.find(&queue);
        if (found == own.end()) return ALCOLL_OK;
        OwnQueue &ours = *found->second;
        lock.unlock();
        return ours.health();
    }

    /* The context is kept, so that no later one gets its number. */
    alcoll_handle number(const sycl::context &context) {
        const std::lock_guard<std::mutex> lock(mutex);
        return contexts.try_emplace(context, contexts.size() + 1).first->second;
    }

  private:
    sycl::queue &add(const sycl::context &context, const sycl::device &device) {
        auto *made = new OwnQueue(context, device);
        own[&made->queue] = made;
        return made->queue;
    }

    std::mutex mutex;
    std::map<const sycl::queue *, OwnQueue *> own;
    std::map<int32_t, sycl::queue *> defaults;
    std::unordered_map<sycl::context, alcoll_handle> contexts;
};

template <class Body>
alcoll_status on_queue(const char *activity, alcoll_stream stream, Body body) {
    return guarded(activity, [&]() -> alcoll_status { return body(forever<Queues>().of(stream)); });
}

inline bool is_recording(const sycl::queue &queue) {
    return queue.ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording;
}

inline bool is_over(const sycl::event &event) {
    return event.get_info<sycl::info::event::command_execution_status>() ==
           sycl::info::event_command_status::complete;
}

/* A barrier with a wait list would block this thread while the event's work is behind a host task,
 * and dpctl leaves those on its queues. */
inline void follow(sycl::queue &queue, const sycl::event &event) {
    queue.submit([&](sycl::handler &handler) {
        handler.depends_on(event);
        handler.ext_oneapi_barrier();
    });
}

inline alcoll_status stream_create(alcoll_stream like, alcoll_handle *stream) {
    return on_queue("making a queue", like, [&](sycl::queue &queue) {
        *stream = reinterpret_cast<alcoll_handle>(&forever<Queues>().create(queue));
        return ALCOLL_OK;
    });
}

inline alcoll_status stream_locate(alcoll_handle stream, int32_t *device, alcoll_handle *context) {
    if (!stream) return fail(ALCOLL_FAILED, "the address of a SYCL queue is null");
    if (const alcoll_status status = refuse_other_runtimes()) return status;
    return on_queue("finding a queue's device", {stream, -1}, [&](sycl::queue &queue) {
        *device = index_of(queue.get_device());
        *context = forever<Queues>().number(queue.get_context());
        return ALCOLL_OK;
    });
}

inline alcoll_status stream_capturing(alcoll_stream stream, int32_t *capturing) {
    return on_queue("asking for a queue's state", stream, [&](sycl::queue &queue) {
        *capturing = is_recording(queue);
        return ALCOLL_OK;
    });
}

inline alcoll_status stream_wait(alcoll_stream stream, alcoll_handle event) {
    return on_queue("waiting for an event", stream, [&](sycl::queue &queue) {
        follow(queue, *reinterpret_cast<sycl::event *>(event));
        return ALCOLL_OK;
    });
}

inline alcoll_status event_record(alcoll_stream stream, alcoll_handle *event) {
    return on_queue("recording an event", stream, [&](sycl::queue &queue) {
        if (const alcoll_status status = forever<Queues>().health(queue)) return status;
        *event = reinterpret_cast<alcoll_handle>(new sycl::event(queue.ext_oneapi_submit_barrier()));
        return ALCOLL_OK;
    });
}

inline alcoll_status event_destroy(int32_t, alcoll_handle event) {
    delete reinterpret_cast<sycl::event *>(event);
    return ALCOLL_OK;
}

} // namespace alcoll
