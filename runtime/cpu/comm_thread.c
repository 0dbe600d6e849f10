#include "runtime/cpu/comm_thread.h"

#include <pthread.h>
#include <stdlib.h>

#include "plan/bounds.h"

struct CommThread {
    Device *device;
    RunKernel *run;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* of all below */
    pthread_cond_t changed;
    int next, end; /* kernels: those before `next` are done, and those before `end` sent */
    bool stops;
    Diag diag;
};

/* Is called with the lock, and runs the kernels without it. */
static void run_next(CommThread *c) {
    while (c->next < c->end) {
        int kernel = c->next;
        if (c->device->plan->kernels.items[kernel].stream == COMM_STREAM && c->diag.status == OK) {
            Diag diag;
            diag_init(&diag);
            pthread_mutex_unlock(&c->lock);
            Status status = c->run(c->device, kernel, &diag);
            pthread_mutex_lock(&c->lock);
            if (status != OK)
                c->diag = diag;
        }
        c->next++;
        pthread_cond_broadcast(&c->changed);
    }
}

static void *serve(void *context) {
    CommThread *c = context;
    pthread_mutex_lock(&c->lock);
    for (run_next(c); !c->stops; run_next(c))
        pthread_cond_wait(&c->changed, &c->lock);
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

Status comm_thread_create(Device *device, RunKernel *run, CommThread **comm_thread, Diag *diag) {
    CommThread *c = *comm_thread = malloc(sizeof *c);
    if (!c)
        return FAIL_MEMORY(diag);
    *c = (CommThread){device, run, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if (!device->link->any_thread)
        return OK;
    if (pthread_create(&c->thread, NULL, serve, c))
        return FAIL(diag, ERR_MEMORY, "cannot start the thread that communicates");
    c->has_thread = true;
    return OK;
}

void comm_thread_destroy(CommThread *c) {
    if (!c)
        return;
    pthread_mutex_lock(&c->lock);
    c->stops = true;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);
    if (c->has_thread)
        pthread_join(c->thread, NULL);
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
    free(c);
}

void comm_thread_begin(CommThread *c, int first) {
    pthread_mutex_lock(&c->lock);
    c->next = c->end = first;
    pthread_mutex_unlock(&c->lock);
}

void comm_thread_submit(CommThread *c, int kernel) {
    pthread_mutex_lock(&c->lock);
    c->end = kernel + 1;
    if (c->has_thread) {
        atomic_store(&c->device->link->awaited, false);
        pthread_cond_broadcast(&c->changed);
    } else {
        run_next(c);
    }
    pthread_mutex_unlock(&c->lock);
}

Status comm_thread_wait(CommThread *c, int kernel, Diag *diag) {
    pthread_mutex_lock(&c->lock);
    atomic_store(&c->device->link->awaited, true);
    while (c->next < (kernel == NONE ? c->end : kernel + 1) || (c->diag.status != OK && c->next < c->end))
        pthread_cond_wait(&c->changed, &c->lock);
    atomic_store(&c->device->link->awaited, c->next == c->end);
    Status status = c->diag.status;
    if (status != OK)
        diag_report(diag, status, "%s", c->diag.message);
    pthread_mutex_unlock(&c->lock);
    return status;
}
