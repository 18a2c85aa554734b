/* A thread that makes one communicator's calls of oneCCL, in order.
 *
 * oneCCL may block in any call, and can cancel none. So a call that is given up keeps its thread.
 */
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "../common/exceptions.h"
#include "worker.h"

namespace alcoll {

class Call {
  public:
    Call(const char *name, std::function<void()> body) : name(name), body(std::move(body)) {}

    /* The result stays once it is not pending. */
    alcoll_status state() const {
        const alcoll_status now = status;
        if (now == ALCOLL_FAILED) return fail(now, "%s", failure.c_str());
        if (now == ALCOLL_PENDING && Worker::has_ended())
            return fail(ALCOLL_FAILED, "%s", Worker::ENDED);
        return now;
    }

  private:
    friend class Helper;

    void end(alcoll_status result) {
        if (result) failure = last_error();
        status = result;
    }

    const char *const name;
    const std::function<void()> body;
    /* Set before status. */
    std::string failure;
    std::atomic<alcoll_status> status{ALCOLL_PENDING};
};

class Helper {
  public:
    /* The thread ends with last, which is told whether all calls have ended well. */
    static std::shared_ptr<Helper> start(std::function<void(bool)> last) {
        const auto helper = std::make_shared<Helper>();
        std::thread thread([helper, last = std::move(last)] {
            pthread_setname_np(pthread_self(), "alcoll-oneccl");
            const bool is_tidy = helper->serve();
            guarded("freeing a communicator", [&] { return last(is_tidy), ALCOLL_OK; });
            --calls_inside;
        });
        helper->thread = thread.native_handle();
        thread.detach();
        return helper;
    }

    std::shared_ptr<Call> post(const char *name, std::function<void()> body) {
        const auto call = std::make_shared<Call>(name, std::move(body));
        const std::lock_guard<std::mutex> lock(mutex);
        calls.push_back(call);
        changed.notify_one();
        return call;
    }

    /* Waits for nothing. Calls that have not begun never will. */
    void close(bool abort) {
        const std::lock_guard<std::mutex> lock(mutex);
        is_tidy &= !abort && !is_busy && calls.empty();
        is_closed = true;
        /* For last. Counted here, so that an exit cannot come between. */
        ++calls_inside;
        changed.notify_one();
    }

    /* For a call that may never end, in which oneCCL spins. */
    void demote() {
        const std::lock_guard<std::mutex> lock(mutex);
        const sched_param none{};
        if (is_busy) pthread_setschedparam(thread, SCHED_IDLE, &none);
    }

  private:
    bool serve() {
        std::unique_lock<std::mutex> lock(mutex);
        for (;;) {
            changed.wait(lock, [&] { return is_closed || !calls.empty(); });
            if (is_closed) return is_tidy;
            const std::shared_ptr<Call> call = std::move(calls.front());
            calls.pop_front();
            if (!is_tidy) {
                call->end(fail(ALCOLL_FAILED, "%s: an earlier call has failed", call->name));
                continue;
            }
            is_busy = true;
            lock.unlock();
            ++calls_inside;
            const alcoll_status result = guarded(call->name, [&] {
                if (Worker::has_ended()) throw std::runtime_error(Worker::ENDED);
                return call->body(), ALCOLL_OK;
            });
            --calls_inside;
            lock.lock();
            is_busy = false;
            is_tidy &= result == ALCOLL_OK;
            call->end(result);
        }
    }

    pthread_t thread{};
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::shared_ptr<Call>> calls;
    bool is_busy = false, is_tidy = true, is_closed = false;
};

} // namespace alcoll
