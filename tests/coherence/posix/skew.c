/* Preloaded into a daemon, this puts its wall clock $SKEW_SECONDS ahead. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

static int (*next)(clockid_t, struct timespec *);
static long skew;

__attribute__((constructor)) static void start(void) {
    next = dlsym(RTLD_NEXT, "clock_gettime");
    skew = atol(getenv("SKEW_SECONDS") ?: "0");
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = next(clock, time);
    if (clock == CLOCK_REALTIME)
        time->tv_sec += skew;
    return result;
}
