/* The sockets of oneCCL's store. */
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstdlib>
#include <memory>
#include <string>

namespace alcoll {

/* One end of a socket, as oneCCL writes a store's address. Empty for any other descriptor. */
template <class Ask> std::string end_of(int descriptor, Ask ask) {
    sockaddr_storage storage;
    socklen_t length = sizeof storage;
    auto *address = reinterpret_cast<sockaddr *>(&storage);
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (ask(descriptor, address, &length) ||
        (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
        getnameinfo(address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return "";
    return std::string(host) + "_" + port;
}

/* The store writes each request in pieces, and would wait 40 ms for each acknowledgement. */
inline void tune_sockets(const std::string &store) {
    const std::unique_ptr<DIR, int (*)(DIR *)> all(opendir("/proc/self/fd"), closedir);
    while (const dirent *entry = all ? readdir(all.get()) : nullptr) {
        const int descriptor = std::atoi(entry->d_name), on = 1;
        const std::string own = end_of(descriptor, getsockname);
        if (own.empty() || (own != store && end_of(descriptor, getpeername) != store)) continue;
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        /* A child would keep it open, and the peers of a dead rank reading. */
        fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    }
}

} // namespace alcoll
