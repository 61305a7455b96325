/* Threads that run queued tasks and never need the GIL. workers.py lays the tasks out and keeps their memory alive. */

#include "routines.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum { COPY, MOVE_PAGES, HASH, READ, WRITE };

struct task {
    int64_t began, ended, result; /* the times are nanoseconds, and 0 until then */
    struct task *next;
    int64_t kind, argument[11];
};

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    struct task *first, *last;
    int64_t queued, threads, idle, most, is_closed, is_released, last_began;
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int64_t run(int64_t kind, const int64_t *a) {
    switch (kind) {
    case COPY:
        copy((char *)a[0], (char *)a[1], a[2]);
        return 0;
    case MOVE_PAGES:
        move_pages((char **)a[0], a[1], a[2], a[3], (int64_t *)a[4], (char **)a[5], a[6], a[7], 1);
        return 0;
    case HASH:
        hash_blocks((xxh3)a[0], (char *)a[1], a[2], a[3], (uint64_t *)a[4]);
        return 0;
    case READ: { /* and then hash, by the arguments from the sixth on */
        int64_t length = read_file((char *)a[0], a[1], (char *)a[2], a[3], a[4]);
        return length < 0 ? length : (run(HASH, a + 5), length);
    }
    default:
        return write_file((char *)a[0], (char *)a[1], a[2], (char *)a[3], a[4], a[5], a[6], a[7], a[8]);
    }
}

static void end(struct pool *pool, struct task *task, int64_t result) {
    task->result = result;
    task->ended = now();
    pthread_cond_broadcast(&pool->has_ended);
}

static struct task *take(struct pool *pool) {
    struct task *task = pool->first;
    if (task) {
        pool->first = task->next;
        pool->queued--;
    }
    return task;
}

static void unlock_or_free(struct pool *pool) {
    int is_unused = pool->is_released && !pool->threads;
    pthread_mutex_unlock(&pool->lock);
    if (is_unused)
        free(pool);
}

static void *work(void *argument) {
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (pool->first || !pool->is_closed) {
        struct task *task = take(pool);
        if (!task) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        pool->idle--;
        pool->last_began = task->began = now();
        pthread_mutex_unlock(&pool->lock);
        int64_t result = run(task->kind, task->argument);
        pthread_mutex_lock(&pool->lock);
        pool->idle++;
        end(pool, task, result);
    }
    pool->idle--;
    pool->threads--;
    unlock_or_free(pool);
    return NULL;
}

static int add_thread(struct pool *pool) {
    sigset_t all, before; /* signals are for Python's threads */
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int is_started = !pthread_create(&thread, NULL, work, pool);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_started) {
        pthread_detach(thread);
        pool->threads++;
        pool->idle++;
    }
    return is_started;
}

struct pool *pool_new(int64_t most) {
    struct pool *pool = calloc(1, sizeof *pool);
    pthread_condattr_t monotonic;
    if (pool) {
        pthread_condattr_init(&monotonic);
        pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
        pthread_mutex_init(&pool->lock, NULL);
        pthread_cond_init(&pool->has_work, NULL);
        pthread_cond_init(&pool->has_ended, &monotonic);
        pool->most = most;
    }
    return pool;
}

/* Threads end once the queue is empty. After `release` nobody may use the pool, and the last thread frees it. */
void pool_close(struct pool *pool, int release) {
    pthread_mutex_lock(&pool->lock);
    pool->is_closed = 1;
    pool->is_released = release;
    pthread_cond_broadcast(&pool->has_work);
    unlock_or_free(pool);
}

void pool_start(struct pool *pool, struct task *tasks, int64_t count) {
    pthread_mutex_lock(&pool->lock);
    for (struct task *task = tasks; task < tasks + count; task++) {
        *(pool->first ? &pool->last->next : &pool->first) = task;
        pool->last = task;
        pool->queued++;
    }
    while (pool->idle < pool->queued && pool->threads < pool->most && add_thread(pool))
        ;
    while (!pool->threads && pool->first)
        end(pool, take(pool), -EAGAIN);
    pthread_mutex_unlock(&pool->lock);
    for (int64_t woken = 0; woken < count && woken < pool->most; woken++)
        pthread_cond_signal(&pool->has_work);
}

/* Ends those of the tasks that have not begun. */
void pool_cancel(struct pool *pool, struct task *tasks, int64_t count) {
    pthread_mutex_lock(&pool->lock);
    for (struct task **link = &pool->first, *task; (task = *link);) {
        if (task >= tasks && task < tasks + count) {
            *link = task->next;
            pool->queued--;
            end(pool, task, -ECANCELED);
        } else {
            pool->last = task;
            link = &task->next;
        }
    }
    pthread_mutex_unlock(&pool->lock);
}

/* Waits until the tasks have ended, or for this long. Returns whether they have. */
int64_t pool_wait(struct pool *pool, struct task *tasks, int64_t count, int64_t nanoseconds) {
    int64_t ended = 0, until = now() + nanoseconds;
    struct timespec deadline = {until / 1000000000, until % 1000000000};
    pthread_mutex_lock(&pool->lock);
    do {
        while (ended < count && tasks[ended].ended)
            ended++;
    } while (ended < count && nanoseconds && !pthread_cond_timedwait(&pool->has_ended, &pool->lock, &deadline));
    pthread_mutex_unlock(&pool->lock);
    return ended == count;
}

/* For how long all the threads that the pool may have were busy with their present tasks. */
int64_t pool_stuck_for(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    int64_t nanoseconds = pool->threads == pool->most && !pool->idle ? now() - pool->last_began : 0;
    pthread_mutex_unlock(&pool->lock);
    return nanoseconds;
}
