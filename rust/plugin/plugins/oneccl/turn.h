/* The process's one turn to make or destroy a communicator. */
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <stdexcept>

namespace alcoll {

class Turn {
  public:
    Turn() = default;
    Turn(const Turn &) = delete;

    ~Turn() {
        if (!is_ours) return;
        const std::lock_guard<std::mutex> lock(state().mutex);
        state().holder.reset();
    }

    /* given_up tells, for as long as this lives, that nobody waits for the holder's work. */
    bool try_take(const std::atomic<bool> *given_up = nullptr) {
        const std::lock_guard<std::mutex> lock(state().mutex);
        if (state().holder) return false;
        state().holder = Holder{pthread_self(), given_up, {}};
        return is_ours = true;
    }

    /* Throws if the holder is in oneCCL for good, as it is when a rank was lost just then. */
    static void check_holder() {
        const std::lock_guard<std::mutex> lock(state().mutex);
        auto &holder = state().holder;
        if (!holder || !holder->given_up || !*holder->given_up) return;
        const auto now = std::chrono::steady_clock::now();
        if (!holder->noticed) holder->noticed = now;
        if (now - *holder->noticed < PATIENCE) return;
        const sched_param none{};
        pthread_setschedparam(holder->thread, SCHED_IDLE, &none);
        throw std::runtime_error("oneCCL still waits for a rank that was lost while it made another "
                                 "communicator, and makes no new one until then. Restart the job, "
                                 "or choose another backend");
    }

  private:
    /* A holder whose peers are all there ends well within this. */
    static constexpr std::chrono::seconds PATIENCE{5};

    struct Holder {
        pthread_t thread;
        const std::atomic<bool> *given_up;
        std::optional<std::chrono::steady_clock::time_point> noticed;
    };

    struct State {
        std::mutex mutex;
        std::optional<Holder> holder;
    };

    static State &state() {
        static State &one = *new State;
        return one;
    }

    bool is_ours = false;
};

} // namespace alcoll
