/* oneCCL takes an interrupted system call for a failure, and Python's handlers restart none. */
#pragma once

#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace alcoll {

/* Holds signals back while it lives. Threads that start meanwhile never get one. */
class BlockedSignals {
  public:
    BlockedSignals() {
        sigset_t all;
        sigfillset(&all);
        for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&all, fault);
        pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    BlockedSignals(const BlockedSignals &) = delete;
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }

  private:
    sigset_t before;
};

} // namespace alcoll
