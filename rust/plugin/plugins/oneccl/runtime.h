/* oneCCL's start, and the end of a process that has used it. */
#pragma once

#include <dlfcn.h>

#include <oneapi/ccl.hpp>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <thread>

#include "worker.h"

namespace alcoll {

/* Empty if there is no such file. */
inline std::string resolved(const std::string &path) {
    const std::unique_ptr<char, void (*)(void *)> found(realpath(path.c_str(), nullptr), std::free);
    return found ? found.get() : "";
}

inline std::string folder_of(const std::string &path) { return path.substr(0, path.rfind('/')); }

inline bool is_set_to(const char *variable, const char *value) {
    const char *found = std::getenv(variable);
    return found && !std::strcmp(found, value);
}

/* What vars.sh would provide, in the layouts of wheels, conda and Intel's installer. */
inline void set_paths() {
    Dl_info library;
    if (!dladdr(reinterpret_cast<void *>(&ccl::get_library_version), &library)) return;
    const std::string folder = folder_of(resolved(library.dli_fname));
    /* The GPU kernels are found from here. */
    setenv("CCL_ROOT", folder_of(folder).c_str(), 0);

    /* oneCCL opens an MPI into the global scope even if it will not use it, where it would answer
     * the calls of whichever MPI the program loads later. */
    if (is_set_to("CCL_ATL_TRANSPORT", "ofi")) setenv("CCL_MPI_LIBRARY_PATH", "/dev/null", 0);

    for (const char *choice : {"CCL_OFI_LIBRARY_PATH", "I_MPI_OFI_LIBRARY", "I_MPI_ROOT"})
        if (std::getenv(choice)) return;
    for (const char *place : {"", "/libfabric", "/../../../mpi/latest/opt/mpi/libfabric/lib"}) {
        /* oneCCL refuses a path with dots in it. */
        const std::string fabric = resolved(folder + place + "/libfabric.so.1");
        if (fabric.empty()) continue;
        setenv("CCL_OFI_LIBRARY_PATH", fabric.c_str(), 0);
        for (const char *below : {"/prov", "", "/libfabric"}) {
            const std::string tcp = resolved(folder + place + below + "/libtcp-fi.so");
            if (!tcp.empty()) setenv("FI_PROVIDER_PATH", folder_of(tcp).c_str(), 0);
        }
        return;
    }
}

/* oneCCL warns on standard output that its log level was changed, before it heeds that level. */
class Quiet {
  public:
    Quiet() {
        if (is_set_to("CCL_LOG_LEVEL", "error")) std::cout.setstate(std::ios::failbit);
    }
    ~Quiet() { std::cout.clear(before); }

  private:
    const std::ios::iostate before = std::cout.rdstate();
};

/* oneCCL ends its MPI with its last communicator, and ours stay to the end. A launcher would take
 * the exit for a crash, and kill the other ranks. */
inline void finalize_mpi() {
    const auto holds = [](const char *question) {
        const auto ask = reinterpret_cast<int (*)(int *)>(dlsym(RTLD_DEFAULT, question));
        int answer = 0;
        return ask && !ask(&answer) && answer;
    };
    if (is_set_to("CCL_ATL_TRANSPORT", "ofi")) return;
    if (!holds("MPI_Initialized") || holds("MPI_Finalized")) return;
    reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "MPI_Finalize"))();
}

/* Runs before oneCCL's destructors. Those unload libfabric under any thread that is still in it,
 * and wait for the worker, which may have ended or belong to the parent of a fork. */
inline void leave(int status, void *starter) {
    const bool is_ours = reinterpret_cast<intptr_t>(starter) == getpid() && !Worker::has_ended();
    for (int tries = 0; is_ours && calls_inside && tries < 200; ++tries)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (is_ours && !calls_inside) {
        if (status == 0) finalize_mpi();
        return;
    }
    std::fflush(nullptr);
    _exit(status);
}

/* This changes the environment, so it belongs on the caller's thread. It waits for no peer. */
inline void start_runtime() {
    static const std::string failure = []() -> std::string {
        try {
            set_paths();
            /* Else a destructor tidies the store, and ends the process if its rank is gone. */
            setenv("CCL_PMI_FORCE_FINALIZE", "1", 0);
            const Quiet quiet;
            ccl::init();
        } catch (const std::exception &error) {
            return error.what();
        }
        Worker::watch();
        on_exit(leave, reinterpret_cast<void *>(intptr_t{getpid()}));
        return "";
    }();
    if (!failure.empty()) throw std::runtime_error(failure);
}

} // namespace alcoll
