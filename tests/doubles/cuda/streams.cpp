/* Streams, each of which runs late on a thread of its own, and their capture into graphs. */
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <unistd.h>
#include <utility>

#include "double.h"

struct CUstream_st : doubles::Stream {
    bool blocking, legacy;
    bool started = false;
    /* The front stays until it has run. Each entry has the time of its submission. */
    std::deque<std::pair<doubles::Work, uint64_t>> queue;
    std::condition_variable_any filled;
    /* The captured work that comes before the stream's next. */
    doubles::Clock captured;
};

namespace doubles {

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
    Stream *origin;
    int mode;
    pthread_t thread;
    Graph graph;
    /* For each stream, its last captured work. */
    Clock last;
    uint64_t id = tick();
};

namespace {

auto &streams = *new std::vector<CUstream_st *>;
auto &reached = *new std::condition_variable_any;
std::atomic<uint64_t> now;
CUstream_st *legacy[MAX_DEVICES];
thread_local CUstream_st *per_thread[MAX_DEVICES];
thread_local int capture_mode = GLOBAL;

CUstream_st &whole(Stream &stream) { return static_cast<CUstream_st &>(stream); }

/* The legacy stream does with each blocking stream of its device. */
bool takes_turns(const CUstream_st &a, const CUstream_st &b) {
    return a.device == b.device && a.blocking && b.blocking && a.legacy != b.legacy;
}

void serve(CUstream_st &stream) {
    static const long delay = setting("DOUBLE_DELAY_US", 100);
    for (Lock lock(state);;) {
        stream.filled.wait(lock, [&] { return !stream.queue.empty(); });
        lock.unlock();
        usleep(delay);
        for (lock.lock(); !stream.queue.empty(); stream.queue.pop_front()) {
            Work work = std::move(stream.queue.front().first);
            stream.clock.host = std::max(stream.clock.host, stream.queue.front().second);
            lock.unlock();
            work(stream);
            work = nullptr;
            lock.lock();
        }
    }
}

void push(CUstream_st &stream, Work work) {
    if (!std::exchange(stream.started, true)) spawn([&stream] { serve(stream); });
    stream.queue.emplace_back(std::move(work), tick());
    stream.filled.notify_one();
}

Work reaching(const Mark &mark) {
    return [mark](Stream &on) {
        const Lock lock(state);
        mark->clock = on.clock;
        mark->clock.set(on.id, tick());
        mark->when = std::chrono::steady_clock::now();
        mark->reached = true;
        reached.notify_all();
    };
}

Work awaiting(const Mark &mark) {
    return [mark](Stream &on) {
        synchronize(mark);
        on.clock.merge(mark->clock);
    };
}

/* Waits too, but hides no race. */
Work following(const Mark &mark) {
    return [mark](Stream &) { synchronize(mark); };
}

} // namespace

uint64_t tick() { return ++now; }

void Clock::set(size_t stream, uint64_t time) {
    if (streams.size() <= stream) streams.resize(stream + 1);
    streams[stream] = std::max(streams[stream], time);
}

void Clock::merge(const Clock &other) {
    host = std::max(host, other.host);
    for (size_t stream = other.streams.size(); stream--;) set(stream, other.streams[stream]);
}

CUstream_st *create_stream(bool blocking) {
    const Lock lock(state);
    auto *stream = new CUstream_st;
    stream->id = streams.size();
    stream->device = current_device();
    stream->blocking = blocking;
    stream->legacy = false;
    return streams.emplace_back(stream);
}

Stream &stream_of(CUstream_st *handle) {
    const Lock lock(state);
    if (const auto number = reinterpret_cast<uintptr_t>(handle); number <= 2) {
        CUstream_st *&stream = (number == 2 ? per_thread : legacy)[current_device()];
        if (!stream) (stream = create_stream(true))->legacy = number != 2;
        return *stream;
    }
    REQUIRE(std::count(streams.begin(), streams.end(), handle), "%p is no stream", handle);
    return *handle;
}

void enqueue(Stream &target, Work work) {
    const Lock lock(state);
    CUstream_st &stream = whole(target);
    if (stream.capture) {
        const uint64_t time = tick();
        stream.captured.set(stream.id, time);
        stream.capture->last.set(stream.id, time);
        return stream.capture->graph.work.push_back(std::move(work));
    }
    REQUIRE(!is_barred(stream), "the legacy stream is used while a blocking stream is captured");
    for (CUstream_st *other : streams)
        if (takes_turns(stream, *other) && !other->queue.empty()) {
            const Mark mark = std::make_shared<Marker>();
            push(*other, reaching(mark));
            push(stream, awaiting(mark));
        }
    push(stream, std::move(work));
}

void enqueue_in(const Sequences &sequences, Stream &stream, Work work) {
    const Lock lock(state);
    if (stream.capture) {
        stream.capture->graph.sequences.insert(sequences.begin(), sequences.end());
        return enqueue(stream, std::move(work));
    }
    for (const auto &each : sequences)
        if (each->last) enqueue(stream, (each->promised ? awaiting : following)(each->last));
    enqueue(stream, std::move(work));
    const Mark end = sequences.empty() ? nullptr : record(stream);
    for (const auto &each : sequences) each->last = end;
}

void finish(Stream &target, Work work) {
    Lock lock(state);
    CUstream_st &stream = whole(target);
    const auto is_ahead = [&](CUstream_st *other) {
        return (other == &stream || takes_turns(stream, *other)) && !other->queue.empty();
    };
    /* With nothing ahead of it, nobody could tell that it skips the stream's thread. */
    if (!stream.capture && std::none_of(streams.begin(), streams.end(), is_ahead)) {
        stream.clock.host = tick();
        return work(stream);
    }
    enqueue(stream, std::move(work));
    const Mark mark = record(stream);
    lock.unlock();
    synchronize(mark);
}

Mark record(Stream &stream) {
    const Lock lock(state);
    const Mark mark = std::make_shared<Marker>();
    if ((mark->capture = stream.capture))
        mark->clock = whole(stream).captured;
    else
        enqueue(stream, reaching(mark));
    return mark;
}

void wait(Stream &stream, const Mark &mark) {
    const Lock lock(state);
    if (!mark->capture) {
        REQUIRE(!stream.capture, "a captured stream waits for an event from outside its capture");
        return enqueue(stream, awaiting(mark));
    }
    REQUIRE(mark->capture->origin, "a stream waits for an event of a capture that has ended");
    REQUIRE(!whole(stream).legacy, "the legacy stream waits for a captured event");
    REQUIRE(!stream.capture || stream.capture == mark->capture, "a wait merges two captures");
    stream.capture = mark->capture;
    whole(stream).captured.merge(mark->clock);
}

void synchronize(const Mark &mark) {
    Lock lock(state);
    REQUIRE(!mark->capture, "the host waits for captured work");
    reached.wait(lock, [&] { return mark->reached; });
}

void synchronize_device(int device) {
    std::vector<Mark> ends;
    Lock lock(state);
    for (CUstream_st *stream : streams) {
        if (stream->device != device) continue;
        REQUIRE(!stream->capture, "the host waits for a device while a stream of it is captured");
        if (!stream->queue.empty())
            push(*stream, reaching(ends.emplace_back(std::make_shared<Marker>())));
    }
    lock.unlock();
    for (const Mark &end : ends) synchronize(end);
}

bool is_idle(Stream &stream) {
    const Lock lock(state);
    REQUIRE(!stream.capture, "the host queries a captured stream");
    return whole(stream).queue.empty();
}

bool is_barred(Stream &stream) {
    const Lock lock(state);
    return whole(stream).legacy && std::any_of(streams.begin(), streams.end(), [&](auto *other) {
               return other->capture && other->blocking && other->device == stream.device;
           });
}

void begin_capture(Stream &stream, int mode) {
    const Lock lock(state);
    REQUIRE(!whole(stream).legacy && !stream.capture, "this stream cannot begin a capture");
    stream.capture = std::make_shared<Capture>(Capture{&stream, mode, pthread_self(), {}, {}});
}

/* The graph runs in the order of capture, which is one of the orders that its edges allow. */
Graph end_capture(Stream &origin) {
    const Lock lock(state);
    const auto capture = origin.capture;
    REQUIRE(capture && capture->origin == &origin, "this stream began no capture");
    for (size_t id = 0; id < capture->last.streams.size(); ++id)
        REQUIRE(whole(origin).captured.covers(id, capture->last.streams[id]),
                "a capture ends with work on stream %zu that was never joined", id);
    for (CUstream_st *stream : streams)
        if (stream->capture == capture) {
            stream->capture = nullptr;
            stream->captured = {};
        }
    capture->origin = nullptr;
    return std::move(capture->graph);
}

uint64_t capture_id(Stream &stream) { return stream.capture ? stream.capture->id : 0; }

int exchange_capture_mode(int mode) { return std::exchange(capture_mode, mode); }

void forbid_in_capture(const char *call) {
    if (capture_mode == RELAXED) return;
    const Lock lock(state);
    for (CUstream_st *stream : streams)
        if (const Capture *capture = stream->capture.get())
            REQUIRE(pthread_equal(capture->thread, pthread_self())
                        ? capture->mode == RELAXED
                        : capture->mode != GLOBAL || capture_mode != GLOBAL,
                    "%s would invalidate a capture", call);
}

} // namespace doubles

using namespace doubles;

/* For tests. A hold orders nothing, so it hides no race. */
extern "C" {

Mark *double_hold(CUstream_st *stream) {
    const Mark gate = std::make_shared<Marker>();
    enqueue(stream_of(stream), following(gate));
    return new Mark(gate);
}

void double_release(Mark *gate) {
    const Lock lock(state);
    (*gate)->reached = true;
    reached.notify_all();
    delete gate;
}

void double_sleep(CUstream_st *stream, int microseconds) {
    enqueue(stream_of(stream), [=](Stream &) { usleep(microseconds); });
}

int double_stream_count() {
    const Lock lock(state);
    return streams.size();
}
}
