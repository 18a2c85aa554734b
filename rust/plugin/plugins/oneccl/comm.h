/* A communicator, and the thread that calls it. */
#pragma once

#include "helper.h"
#include "rendezvous.h"

namespace alcoll {

/* What a call uses. It outlives the handle for as long as the helper thread does. */
struct Member {
    Member(const Token &token, alcoll_ranks ranks) : token(token), ranks(ranks) {}

    const Token token;
    const alcoll_ranks ranks;
    std::shared_ptr<ccl::communicator> communicator;
    std::atomic<bool> given_up{false};
};

class VendorComm {
  public:
    /* Starts to join. make gives the communicator for a store. */
    template <class Make>
    VendorComm(const Token &token, alcoll_ranks ranks, Make make)
        : member(std::make_shared<Member>(token, ranks)),
          helper(Helper::start([member = member](bool is_tidy) { part(*member, is_tidy); })),
          joining(helper->post("making a oneCCL communicator",
                               [&member = *member, make] { join(member, make); })) {}

    alcoll_ranks ranks() const { return member->ranks; }

    alcoll_status state() const {
        if (const alcoll_status status = joining->state()) return status;
        return launched ? launched->state() : ALCOLL_OK;
    }

    std::shared_ptr<Call> start(const char *name, std::function<void(const Member &)> body) {
        if (joining->state()) throw std::logic_error("the communicator has not been joined");
        return helper->post(name, [&member = *member, body = std::move(body)] { body(member); });
    }

    /* The same for a call whose end state tells. */
    void launch(const char *name, std::function<void(const Member &)> body) {
        if (state()) throw std::logic_error("the communicator's last call has not ended");
        launched = start(name, std::move(body));
    }

    void close(bool abort) {
        member->given_up = true;
        /* A rendezvous notices that, and may hold a lock that others wait for. */
        if (joining->state() == ALCOLL_OK) helper->demote();
        helper->close(abort);
    }

  private:
    template <class Make> static void join(Member &member, Make make) {
        try {
            Rendezvous rendezvous(member.token, member.ranks, member.given_up);
            member.communicator = rendezvous.hold(make);
        } catch (const ccl::exception &error) {
            if (!std::strstr(error.what(), "unexpected comm_id")) throw;
            throw std::runtime_error("oneCCL has room for about 170 communicators in a process, "
                                     "and keeps those that ended in an error. Close some, or use "
                                     "another backend");
        }
    }

    /* What was given up cannot be taken back from oneCCL. Its communicator is kept, or the next one
     * would get the same tags and with them its messages. */
    static void part(Member &member, bool is_tidy) {
        if (!member.communicator) return;
        (is_tidy && !Worker::has_ended() ? retire : keep)(std::move(member.communicator));
    }

    const std::shared_ptr<Member> member;
    const std::shared_ptr<Helper> helper;
    const std::shared_ptr<Call> joining;
    std::shared_ptr<Call> launched;
};

inline VendorComm &as_comm(alcoll_handle handle) { return *reinterpret_cast<VendorComm *>(handle); }

} // namespace alcoll
