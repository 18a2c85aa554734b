// A link with a delay, for kernels without netem: `delay MICROSECONDS` makes the TAP devices end0
// and end1, says so, and passes frames between them until its standard input ends.

#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// A frame may be 64 KiB, as on a device that segments by itself.
enum { FRAME = 66 << 10, FRAMES = 4096 };

struct frame {
    long due, len;
    char *bytes;
};

struct line {
    int device;
    struct frame frames[FRAMES];
    unsigned long first, last;
};

static struct line lines[2];
// The buffer that was freed last is in the cache.
static char *spare[2 * FRAMES];
static int spares;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int open_device(int number) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "end%d", number);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) ||
        ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)) {
        perror("cannot make a TAP device");
        exit(1);
    }
    return device;
}

static void take_in(struct line *line, long delay) {
    while (line->last - line->first < FRAMES) {
        char *bytes = spares ? spare[--spares] : malloc(FRAME);
        long len = read(line->device, bytes, FRAME);
        if (len <= 0) {
            spare[spares++] = bytes;
            return;
        }
        line->frames[line->last++ % FRAMES] = (struct frame){now() + delay, len, bytes};
    }
}

// Gives the nanoseconds until the next frame is due.
static long pass_on(struct line *line, int to) {
    for (; line->first < line->last; line->first++) {
        struct frame *frame = &line->frames[line->first % FRAMES];
        long left = frame->due - now();
        if (left > 0) return left;
        // A frame that the device refuses is lost, as on any link.
        (void)!write(to, frame->bytes, frame->len);
        spare[spares++] = frame->bytes;
    }
    return 999999999;
}

int main(int count, char **arguments) {
    long delay = count > 1 ? 1000 * atol(arguments[1]) : 0;
    // The ranks spin on every core, and must not make a frame late.
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
    prctl(PR_SET_TIMERSLACK, 1);
    struct pollfd watched[3] = {[2] = {STDIN_FILENO, POLLIN, 0}};
    for (int end = 0; end < 2; end++) {
        lines[end].device = open_device(end);
        watched[end] = (struct pollfd){lines[end].device, POLLIN, 0};
    }
    puts("ready");
    fflush(stdout);
    while (!watched[2].revents) {
        struct timespec pause = {0, 999999999};
        for (int end = 0; end < 2; end++) {
            take_in(&lines[end], delay);
            long left = pass_on(&lines[end], lines[1 - end].device);
            if (left < pause.tv_nsec) pause.tv_nsec = left;
        }
        ppoll(watched, 3, &pause, NULL);
    }
}
