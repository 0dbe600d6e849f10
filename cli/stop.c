#include "cli/stop.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* `timeout` and launchers send one signal twice, to the process and to its group. */
enum { ECHO_MS = 500 };

static atomic_int first_signal;
static atomic_llong first_ms;

static long long clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Someone who insists ends the process at once. A hang-up or a closed pipe repeats with nobody meaning it. */
static void note_signal(int number) {
    if (!first_signal) {
        first_ms = clock_ms();
        first_signal = number;
    } else if (number == first_signal && (number == SIGINT || number == SIGTERM || number == SIGUSR1) &&
               clock_ms() - first_ms > ECHO_MS) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

/* Under nohup, a run is meant to outlive its terminal. */
static bool is_ignored(int number) {
    struct sigaction old;
    return !sigaction(number, NULL, &old) && old.sa_handler == SIG_IGN;
}

void catch_stop_signals(void) {
    /* Left out are those of faults, SIGQUIT, which is meant to end a process at once, and the profilers' SIGPROF. */
    static const int numbers[] = {SIGINT,  SIGTERM, SIGUSR1,   SIGUSR2, SIGHUP, SIGPIPE,
                                  SIGXCPU, SIGALRM, SIGVTALRM, SIGPWR,  0};
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    for (const int *number = numbers; *number; number++)
        if (*number != SIGHUP || !is_ignored(*number))
            sigaction(*number, &action, NULL);
}

int stop_signal(void) {
    return first_signal;
}
