/* A team of threads, behind the three functions that generated code expects of OpenMP. */
#include <immintrin.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

/* About a millisecond, so that threads stay awake between stages and between calls that follow closely. */
#define SPINS_BEFORE_SLEEPING 40000

/* A number that threads wait for. It has a cache line of its own, since they spin on it. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic unsigned value, sleepers;
} counter;

typedef struct {
    tk_team *team;
    pthread_t thread;
    int number;
} member;

struct tk_team {
    counter launched, finished;
    void (*body)(void *); /* NULL ends the threads */
    void *frame;
    int wanted, size; /* with the caller; `size` is 0 until the threads are started */
    int spins;
    member *members;
};

static _Thread_local tk_team *own_team;
static _Thread_local int own_number;

static void wait_for(counter *awaited, unsigned wanted, int spins) {
    for (unsigned seen; (seen = awaited->value) != wanted;) {
        if (spins > 0) {
            spins--;
            _mm_pause();
        } else {
            awaited->sleepers++;
            syscall(SYS_futex, &awaited->value, FUTEX_WAIT_PRIVATE, seen, NULL);
            awaited->sleepers--;
        }
    }
}

static void advance(counter *awaited) {
    awaited->value++;
    if (awaited->sleepers)
        syscall(SYS_futex, &awaited->value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void *work(void *argument) {
    const member *self = argument;
    tk_team *team = own_team = self->team;
    own_number = self->number;
    for (unsigned launch = 1;; launch++) {
        wait_for(&team->launched, launch, team->spins);
        if (!team->body)
            return NULL;
        team->body(team->frame);
        advance(&team->finished);
    }
}

/* Starts as many threads as the system allows. They take no signals, which are the program's own. */
static void start(tk_team *team) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (team->size = 1; team->size < team->wanted; team->size++) {
        member *next = &team->members[team->size];
        *next = (member){.team = team, .number = team->size};
        if (pthread_create(&next->thread, NULL, work, next))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

tk_team *tk_new_team(int threads, bool sleeps) {
    tk_team *team = aligned_alloc(CACHE_LINE, sizeof *team);
    member *members = calloc(threads, sizeof *members);
    if (!team || !members) {
        free(team);
        free(members);
        return NULL;
    }
    *team = (tk_team){.wanted = threads, .spins = sleeps ? 0 : SPINS_BEFORE_SLEEPING, .members = members};
    return team;
}

void tk_use_team(tk_team *team) { own_team = team; }

/* For the child of a fork, which has none of the threads. */
void tk_forget_threads(tk_team *team) {
    *team = (tk_team){.wanted = team->wanted, .spins = team->spins, .members = team->members};
}

void tk_free_team(tk_team *team) {
    if (!team)
        return;
    team->body = NULL;
    advance(&team->launched);
    for (int n = 1; n < team->size; n++)
        pthread_join(team->members[n].thread, NULL);
    free(team->members);
    free(team);
}

/* Runs `body` on each thread of this thread's team. */
void tk_launch(void (*body)(void *), void *frame, unsigned threads, unsigned flags) {
    (void)threads, (void)flags;
    tk_team *team = own_team;
    if (!team->size)
        start(team);
    team->body = body;
    team->frame = frame;
    unsigned all_finished = team->finished.value + team->size - 1;
    advance(&team->launched);
    body(frame);
    wait_for(&team->finished, all_finished, team->spins);
}

int tk_thread_number(void) { return own_number; }

int tk_team_size(void) { return own_team->size; }
