/* Makes up for Redox's clocks. The build has the linker send these calls here, with `--wrap`. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#define NS_PER_SECOND 1000000000LL

/*
 * relibc accepts the monotonic clock for a condition variable, but waits by the real-time clock.
 * RVVM's timed waits then end at once, and its guest hangs. If refused, it uses the real-time clock.
 */
int __wrap_pthread_condattr_setclock(pthread_condattr_t *attributes, clockid_t clock)
{
    (void)attributes;
    return clock == CLOCK_REALTIME ? 0 : EINVAL;
}

int __real_clock_gettime(clockid_t clock, struct timespec *time);

/* The monotonic clock can step back, which RVVM and its guests take for a very long wait. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    static atomic_llong latest_ns;
    int result = __real_clock_gettime(clock, time);
    if (result != 0 || clock != CLOCK_MONOTONIC)
        return result;
    long long now = time->tv_sec * NS_PER_SECOND + time->tv_nsec;
    long long latest = atomic_load(&latest_ns);
    while (now > latest)
        if (atomic_compare_exchange_weak(&latest_ns, &latest, now))
            return 0;
    time->tv_sec = latest / NS_PER_SECOND;
    time->tv_nsec = latest % NS_PER_SECOND;
    return 0;
}
