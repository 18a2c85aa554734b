/* Moves a group's data between ranks, through the clique's memory.
 *
 * Nothing is eager: an operation ends only once every peer has come to its own. A peer that has
 * died, or that moves another number of bytes, leaves the stream waiting. An abort ends the rank's
 * operations and those that match them on its peers, with garbage.
 */
#include <algorithm>
#include <cstring>

#include "clique.h"

namespace doubles {
namespace {

struct Transfer {
    const Operation *of;
    const char *input;
    /* Outputs are written last, since some are inputs. A reduction has a block for each rank. */
    std::unique_ptr<char[]> arrived;
    /* Its place among the communicator's collectives, or among its channel's messages. */
    uint64_t number = 0;
    size_t moved = 0;
    bool is_wrong = false;
};

/* Transfers that run in order, beside the group's other lanes. */
struct Lane {
    ncclComm &comm;
    std::vector<Transfer *> transfers;
    size_t ended = 0;

    explicit Lane(ncclComm &comm) : comm(comm) {}
    virtual ~Lane() = default;
    /* Moves what it can. True once all have ended. */
    virtual bool advance() = 0;
    /* After an abort, lets the peers go on. */
    virtual void abandon() = 0;

    bool has_ended() const { return ended == transfers.size(); }

    void spoil_below(uint64_t number) {
        while (!has_ended() && transfers[ended]->number < number)
            transfers[ended++]->is_wrong = true;
    }
};

/* In each round every rank shows the next part of its input. The last to do so wakes the others,
 * so a round costs a rank one wake-up. Slots alternate, as a rank can be one round ahead. */
struct Collectives : Lane {
    using Lane::Lane;
    bool has_arrived = false, is_stuck = false;

    Slot &slot_of(int rank) {
        return reinterpret_cast<Slot *>(comm.shared + 1)[2 * rank + comm.rounds % 2];
    }

    bool has_everyone(uint64_t arrivals) { return arrivals >= (comm.rounds + 1) * comm.size; }

    void show(const Transfer &next) {
        const Operation &operation = *next.of;
        const bool has_blocks = operation.label.kind == ALLGATHER ||
                                operation.label.kind == REDUCE_SCATTER;
        Slot &slot = slot_of(comm.rank);
        slot.label = operation.label;
        slot.whole_bytes = operation.block_bytes() * (has_blocks ? comm.size : 1);
        if (next.input) {
            const size_t bytes = std::min(Slot::BYTES, operation.input_bytes() - next.moved);
            std::memcpy(slot.data, next.input + next.moved, bytes);
            premultiply(slot.data, bytes, operation);
        }
        has_arrived = true;
        if (has_everyone(++comm.shared->arrivals)) ring_bells(comm);
    }

    void take(Transfer &next) {
        const Label &label = next.of->label;
        for (int rank = 0; rank < comm.size; ++rank) {
            is_stuck |= slot_of(rank).whole_bytes != slot_of(comm.rank).whole_bytes;
            next.is_wrong |= slot_of(rank).label != label;
        }
        has_arrived = false;
        if (is_stuck) return;
        const size_t block = next.of->block_bytes();
        const size_t start = label.kind == REDUCE_SCATTER ? comm.rank * block : 0;
        const size_t from = std::max(start, next.moved);
        const size_t to = std::min(start + block, next.moved + Slot::BYTES);
        for (int rank = 0; rank < comm.size && next.arrived && from < to; ++rank) {
            if (label.kind == BROADCAST && rank != label.root) continue;
            char *into = next.arrived.get() + (label.kind == BROADCAST ? 0 : rank * block);
            std::memcpy(into + from - start, slot_of(rank).data + from - next.moved, to - from);
        }
        ++comm.rounds;
        next.moved += Slot::BYTES;
        if (next.is_wrong || next.moved >= std::max(block, next.of->input_bytes())) ++ended;
    }

    bool advance() override {
        while (!has_ended()) {
            /* Read first: a round that the aborted rank saw end must end well here too. */
            const uint64_t abandoned = comm.shared->abandoned;
            if (has_arrived && has_everyone(comm.shared->arrivals)) {
                take(*transfers[ended]);
            } else if (abandoned) {
                if (transfers[ended]->number < abandoned) has_arrived = false;
                spoil_below(abandoned);
                break;
            } else if (has_arrived || is_stuck) {
                break;
            } else {
                show(*transfers[ended]);
            }
        }
        return has_ended();
    }

    void abandon() override {
        if (has_ended()) return;
        auto &abandoned = comm.shared->abandoned;
        for (uint64_t seen = 0; seen < comm.collectives;)
            if (abandoned.compare_exchange_weak(seen, comm.collectives)) break;
        ring_bells(comm);
    }
};

/* One end of a channel. In its ring, each message follows its length. */
struct Messages : Lane {
    Channel &channel;
    const int peer;
    const bool sending;
    uint64_t length = 0;

    explicit Messages(const Operation &first)
        : Lane(*first.comm), channel(channel_of(first)), peer(first.label.root),
          sending(first.label.kind == SEND) {}

    void move() {
        const size_t capacity = ring_bytes(comm.size);
        const int index = sending ? comm.rank * comm.size + peer : peer * comm.size + comm.rank;
        char *ring = reinterpret_cast<char *>(comm.shared) + rings_offset(comm.size);
        ring += index * capacity;
        auto &position = sending ? channel.written : channel.read;
        const uint64_t before = position;
        while (!has_ended()) {
            Transfer &next = *transfers[ended];
            const bool in_length = next.moved < sizeof length;
            if (sending) length = next.of->block_bytes();
            if (!in_length && length != next.of->block_bytes()) break;
            const size_t left = sizeof length + (in_length ? 0 : length) - next.moved;
            if (left == 0) {
                ++ended;
                continue;
            }
            const size_t filled = channel.written - channel.read, at = position % capacity;
            const size_t bytes =
                std::min({left, capacity - at, sending ? capacity - filled : filled});
            if (bytes == 0) break;
            char *data = sending ? const_cast<char *>(next.input) : next.arrived.get();
            char *own = in_length ? reinterpret_cast<char *>(&length) + next.moved
                                  : data + next.moved - sizeof length;
            std::memcpy(sending ? ring + at : own, sending ? own : ring + at, bytes);
            next.moved += bytes;
            position += bytes;
        }
        if (position != before) ring_bell(comm, peer);
    }

    bool is_delivered() const {
        return has_ended() && (!sending || channel.read == channel.written);
    }

    bool advance() override {
        const uint64_t abandoned = channel.abandoned[!sending];
        abandoned ? spoil_below(abandoned) : move();
        return is_delivered() || transfers.back()->number < abandoned;
    }

    void abandon() override {
        if (is_delivered()) return;
        channel.abandoned[sending] = transfers.back()->number + 1;
        ring_bell(comm, peer);
    }
};

void deliver(const Transfer &transfer, char *output) {
    const Operation &each = *transfer.of;
    const ncclComm &comm = *each.comm;
    if (transfer.is_wrong) return void(std::memset(output, GARBAGE, each.output_bytes()));
    if (each.label.kind > REDUCE_SCATTER)
        return void(std::memcpy(output, transfer.arrived.get(), each.output_bytes()));
    std::vector<const char *> sources;
    for (int rank = 0; rank < comm.size; ++rank)
        sources.push_back(transfer.arrived.get() + rank * each.block_bytes());
    /* A ring ends at the rank that owns the result, so it does not add in rank order. */
    const int owner = each.label.kind == REDUCE_SCATTER ? comm.rank : each.label.root;
    reduce(output, sources, owner + 1, each.label);
}

} // namespace

size_t Operation::input_bytes() const {
    if (label.kind == RECEIVE || (label.kind == BROADCAST && label.root != comm->rank)) return 0;
    return block_bytes() * (label.kind == REDUCE_SCATTER ? comm->size : 1);
}

size_t Operation::output_bytes() const {
    if (label.kind == SEND || (label.kind == REDUCE && label.root != comm->rank)) return 0;
    return block_bytes() * (label.kind == ALLGATHER ? comm->size : 1);
}

void run_group(Stream &on, const Operations &operations) {
    ncclComm &comm = *operations[0].comm;
    const auto input_of = [&](const Operation &each) {
        return touch(on, each.input, each.input_bytes(), READ, each.name);
    };
    const auto output_of = [&](const Operation &each) {
        return touch(on, each.output, each.output_bytes(), WRITE, each.name);
    };
    std::vector<Transfer> transfers;
    transfers.reserve(operations.size());
    std::map<std::pair<int, int>, std::unique_ptr<Lane>> lanes;
    for (const Operation &each : operations) {
        const int kind = each.label.kind, peer = each.label.root;
        Transfer &transfer = transfers.emplace_back(&each, input_of(each));
        const size_t blocks = kind <= REDUCE_SCATTER ? comm.size : 1;
        if (output_of(each)) transfer.arrived.reset(new char[blocks * each.output_bytes()]);
        auto &lane = lanes[each.is_message() ? std::pair(kind, peer) : std::pair(0, 0)];
        if (!lane && each.is_message()) lane = std::make_unique<Messages>(each);
        if (!lane) lane = std::make_unique<Collectives>(comm);
        uint64_t &begun = each.is_message() ? comm.messages[kind == SEND][peer] : comm.collectives;
        transfer.number = begun++;
        lane->transfers.push_back(&transfer);
    }
    const bool ended = await(comm, [&] {
        bool done = true;
        for (const auto &[key, lane] : lanes) done &= lane->advance();
        return done;
    });
    if (!ended)
        for (const auto &[key, lane] : lanes) lane->abandon();
    for (Transfer &transfer : transfers) {
        transfer.is_wrong |= !ended;
        /* Once more, since the buffers had to last until now. */
        input_of(*transfer.of);
        if (char *output = output_of(*transfer.of)) deliver(transfer, output);
    }
}

} // namespace doubles
