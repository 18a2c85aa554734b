/* How the ranks of a new communicator find each other, and agree on when to make it.
 *
 * oneCCL holds a lock of the whole process while it waits for the other ranks of a new
 * communicator, so communicators that overlap would deadlock if each began at once. Each process
 * has one turn to give, and a communicator collects its members' turns in the order of their
 * identities. Until it has them all, it can be given up.
 */
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "../common/exceptions.h"
#include "runtime.h"
#include "sockets.h"
#include "turn.h"

namespace alcoll {

using Store = std::shared_ptr<ccl::kvs>;

inline uint64_t random_number() {
    std::random_device source;
    return uint64_t{source()} << 32 | source();
}

struct Token {
    /* The text at the start of oneCCL's address. */
    char address[248];
    /* Ports are reused, so a late rank of an earlier communicator may find this one's store. */
    uint64_t number;
};

static_assert(sizeof(Token) == sizeof(alcoll_token));

/* The stores that this process serves, from their token until it joins with that. */
class Stores {
  public:
    static Token open() {
        const Store store = serve();
        Token token{{}, random_number()};
        std::memcpy(token.address, store->get_address().data(), sizeof token.address - 1);
        /* Later connections inherit from the socket that listens. With an answer, the store has
         * accepted this rank's own. */
        tune_sockets(token.address);
        store->get("nothing");
        tune_sockets(token.address);
        const std::lock_guard<std::mutex> lock(all().mutex);
        all().served[token.number] = store;
        return token;
    }

    static Store reach(const Token &token) {
        std::unique_lock<std::mutex> lock(all().mutex);
        if (auto own = all().served.extract(token.number)) return own.mapped();
        lock.unlock();
        ccl::kvs::address_type address{};
        std::memcpy(address.data(), token.address, sizeof token.address);
        const Store store = ccl::create_kvs(address);
        tune_sockets(address.data());
        return store;
    }

  private:
    /* Closing a store waits until every other rank has closed its end, so a thread does it. */
    static Store serve() {
        auto *own = new Store(ccl::create_main_kvs());
        return Store(own->get(), [own](ccl::kvs *) {
            guarded("closing a store", [&] {
                std::thread([own] { delete own; }).detach();
                return ALCOLL_OK;
            });
        });
    }

    static Stores &all() {
        static Stores &stores = *new Stores;
        return stores;
    }

    std::mutex mutex;
    std::map<uint64_t, Store> served;
};

/* The first communicator of the process. oneCCL closes its transport with the last one, and keeps
 * state that refers to it, so this one is never destroyed. The turn guards it. */
inline std::shared_ptr<ccl::communicator> &first_communicator() {
    static auto &first = *new std::shared_ptr<ccl::communicator>;
    return first;
}

/* Destroys a communicator, or leaves that to a later call if a rendezvous has the turn: a
 * rendezvous may never end, and its lock in oneCCL is needed here too. */
inline void retire(std::shared_ptr<ccl::communicator> communicator) {
    static auto &mutex = *new std::mutex;
    static auto &waiting = *new std::vector<std::shared_ptr<ccl::communicator>>;
    const std::lock_guard<std::mutex> lock(mutex);
    waiting.push_back(std::move(communicator));
    if (Turn turn; turn.try_take()) waiting.clear();
}

/* Holds a communicator for as long as the process lives. */
inline void keep(std::shared_ptr<ccl::communicator> communicator) {
    static auto &mutex = *new std::mutex;
    static auto &kept = *new std::vector<std::shared_ptr<ccl::communicator>>;
    const std::lock_guard<std::mutex> lock(mutex);
    kept.push_back(std::move(communicator));
}

class Rendezvous {
  public:
    Rendezvous(const Token &token, alcoll_ranks ranks, const std::atomic<bool> &given_up)
        : store(Stores::reach(token)), prefix(std::to_string(token.number)), ranks(ranks),
          given_up(given_up) {}

    /* Calls make with the store, once every member is about to do the same. */
    template <class Make> std::shared_ptr<ccl::communicator> hold(Make make) {
        if (const int before = predecessor(); before >= 0) await("turn", before);
        Turn turn;
        for (rest(); !turn.try_take(&given_up); rest()) Turn::check_holder();

        auto &first = first_communicator();
        post("turn", first ? "later" : "first");
        /* Peers that see every turn go on into oneCCL, and stay there unless this rank follows. So
         * it gives up only after they have had the time to hear of that. */
        grace = std::chrono::seconds(1);
        bool all_first = true;
        for (int rank = 0; rank < ranks.size; ++rank) all_first &= await("turn", rank) == "first";
        /* A first communicator has other steps than a later one, so the two kinds cannot meet. */
        if (!first && !all_first)
            first = std::make_shared<ccl::communicator>(
                ccl::create_communicator(1, 0, ccl::create_main_kvs()));

        /* The store outlasts the communicator, which would otherwise close it. */
        const std::shared_ptr<ccl::communicator> made(
            new ccl::communicator(make(store)), [store = store](auto *ended) { delete ended; });
        if (!first) first = made;
        return made;
    }

  private:
    /* The rank whose turn is collected just before this one's, or -1. */
    int predecessor() {
        static const uint64_t identity = random_number();
        post("identity", std::to_string(identity));
        std::map<uint64_t, int> order;
        for (int rank = 0; rank < ranks.size; ++rank)
            order[std::stoull(await("identity", rank))] = rank;
        const auto own = order.find(identity);
        return own == order.begin() ? -1 : std::prev(own)->second;
    }

    std::string key(const char *topic, int rank) const {
        return prefix + topic + std::to_string(rank);
    }

    void post(const char *topic, const std::string &text) {
        store->set(key(topic, ranks.rank), {text.c_str(), text.c_str() + text.size() + 1});
        /* oneCCL gives no sign that it has failed to open a store, which then stays empty. */
        if (read(topic, ranks.rank) != text)
            throw std::runtime_error("the ranks cannot reach each other's store. Set CCL_KVS_IFACE "
                                     "to a network interface that connects all hosts");
    }

    std::string read(const char *topic, int rank) {
        const auto value = store->get(key(topic, rank));
        return {value.begin(), std::find(value.begin(), value.end(), '\0')};
    }

    std::string await(const char *topic, int rank) {
        for (;; rest())
            if (const std::string text = read(topic, rank); !text.empty()) return text;
    }

    void rest() {
        const auto now = std::chrono::steady_clock::now();
        if (!given_up) last_wanted = now;
        else if (now - last_wanted >= grace) throw std::runtime_error("it was given up");
        std::this_thread::sleep_for(std::chrono::microseconds(500));
    }

    const Store store;
    const std::string prefix;
    const alcoll_ranks ranks;
    const std::atomic<bool> &given_up;
    std::chrono::steady_clock::time_point last_wanted = std::chrono::steady_clock::now();
    std::chrono::seconds grace{0};
};

} // namespace alcoll
