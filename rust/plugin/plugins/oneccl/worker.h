/* The end of oneCCL's worker thread.
 *
 * The worker calls std::terminate at any error of the network, as when a peer dies with data under
 * way. If a call of alcoll's is in oneCCL then, only that thread stops, and the program gets an
 * error. Nothing can start the worker again.
 */
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <oneapi/ccl.hpp>

#include <atomic>
#include <cstdio>
#include <exception>

namespace alcoll {

/* How many of alcoll's threads are in oneCCL. */
inline std::atomic<int> calls_inside{0};

class Worker {
  public:
    static constexpr const char *ENDED =
        "oneCCL has stopped after an error of the network, such as a rank lost during a transfer, "
        "and cannot start again in this process. Restart the job, or choose another backend";

    static void watch() { next = std::set_terminate(stop); }

    static bool has_ended() { return ended; }

  private:
    [[noreturn]] static void stop() {
        if (calls_inside && syscall(SYS_gettid) != getpid() && is_oneccls_error()) {
            ended = true;
            /* Any other user of oneCCL in this process may now wait for ever. */
            std::fprintf(stderr, "alcoll: %s.\n", ENDED);
            for (;;) pause();
        }
        if (next) next();
        std::abort();
    }

    static bool is_oneccls_error() {
        try {
            if (const auto error = std::current_exception()) std::rethrow_exception(error);
        } catch (const ccl::exception &) {
            return true;
        } catch (...) {
        }
        return false;
    }

    static inline std::terminate_handler next;
    static inline std::atomic<bool> ended{false};
};

} // namespace alcoll
