/* An exchange as ccl::alltoallv, which takes its parts only end to end, in rank order. */
#pragma once

#include <numeric>

#include "comm.h"

namespace alcoll {

using Segments = std::vector<alcoll_segment>;

/* One side of an exchange, without the rank's own part: in place if the rest is end to end, and
 * else in a block. It lives on the helper's stack, so it stays if the call is given up. */
class Row {
  public:
    template <class Address>
    Row(const Segments &segments, Address alcoll_segment::*address, int32_t own) {
        for (const alcoll_segment &segment : segments) {
            parts.push_back(static_cast<char *>(const_cast<void *>(segment.*address)));
            counts.push_back(segment.bytes);
        }
        counts[own] = 0;
    }

    bool is_whole() const {
        const char *end = nullptr;
        for (size_t rank = 0; rank < parts.size(); ++rank) {
            if (!counts[rank]) continue;
            if (end && parts[rank] != end) return false;
            end = parts[rank] + counts[rank];
        }
        return true;
    }

    /* Never null, which oneCCL refuses, nor the same for two empty rows, which means in place. */
    char *place() {
        const size_t bytes = std::accumulate(counts.begin(), counts.end(), size_t{0});
        if (bytes && is_whole())
            for (size_t rank = 0;; ++rank)
                if (counts[rank]) return parts[rank];
        block.reset(new char[bytes + 1]);
        return block.get();
    }

    void pack() {
        each([](char *part, char *packed, size_t bytes) { std::memcpy(packed, part, bytes); });
    }

    void unpack() {
        each([](char *part, char *packed, size_t bytes) { std::memcpy(part, packed, bytes); });
    }

    std::vector<size_t> counts;

  private:
    template <class Copy> void each(Copy copy) {
        char *packed = block.get();
        for (size_t rank = 0; packed && rank < parts.size(); packed += counts[rank++])
            if (counts[rank]) copy(parts[rank], packed, counts[rank]);
    }

    std::vector<char *> parts;
    std::unique_ptr<char[]> block;
};

inline void exchange(const Member &member, const Segments &sends, const Segments &receives) {
    const int32_t own = member.ranks.rank;
    Row sent(sends, &alcoll_segment::from, own), received(receives, &alcoll_segment::to, own);
    char *from = sent.place(), *to = received.place();
    sent.pack();
    if (sends[own].bytes && sends[own].from != receives[own].to)
        std::memmove(receives[own].to, sends[own].from, sends[own].bytes);
    ccl::alltoallv(from, sent.counts, to, received.counts, ccl::datatype::uint8,
                   *member.communicator)
        .wait();
    received.unpack();
}

} // namespace alcoll
