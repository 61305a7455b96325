/* A stand-in for libcuda, with one device whose memory is the process's own.
 *
 * Each piece of work gets its start and end when it is queued, from its stream, the events that this waits for and the
 * bus. A thread moves the bytes as late as it can, so that a missing wait shows as wrong bytes.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define DEVICE 1 /* not 0, which is where a new thread starts */
#define LARGEST_REGISTRATION (512. * (1 << 30))
#define MOST_REGISTRATIONS 65536
#define MOVER_BYTES_PER_SECOND 2e9 /* that this machine's memcpy surely reaches */

struct traits {
    double scale; /* the bytes that each real one stands for */
    double bus_rate, pageable_rate, piece_seconds, submit_seconds, pin_rate;
    double driver_version, can_use_host_pointer;
};

struct counts {
    double batches, pieces, longest_batch, to_device_bytes, to_host_bytes, pageable_bytes, pinned_bytes, refusals;
};

struct CUstream_st {
    double free_at, gate; /* the end of its work, and of the events that it waits for */
    double waited;        /* the seconds for which those held its work up */
};

struct CUevent_st {
    double at;
};

struct move {
    CUdeviceptr to, from;
    size_t size;
};

struct work {
    struct work *next;
    double moves_at, ends_at;
    size_t count;
    struct move moves[];
};

struct traits sim_traits;
struct counts sim_counts;
int sim_is_capturing; /* a graph, in the global mode */

static struct range { CUdeviceptr start, stop; } pinned[MOST_REGISTRATIONS];
static size_t registrations;
static struct work *queue; /* by moves_at; the first stays in it while its bytes move */
static double bus_free_at[2];
static CUresult fatal;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
/* A long call holds `context`, and with it every other thread's launches. `state` guards all of the above. */
static pthread_mutex_t context = PTHREAD_MUTEX_INITIALIZER, state = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static pthread_once_t started = PTHREAD_ONCE_INIT;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static struct timespec as_timespec(double at) { return (struct timespec){(time_t)at, 1e9 * (at - (time_t)at)}; }

static void pause_until(double at) {
    struct timespec early = as_timespec(at - 1e-4); /* since a sleep overshoots */
    if (now() < at - 1e-4) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &early, NULL);
    while (now() < at) {}
}

static void *move_bytes(void *unused) {
    pthread_mutex_lock(&state);
    for (struct work *work;;) {
        if (!(work = queue)) {
            pthread_cond_wait(&changed, &state);
        } else if (now() < work->moves_at) {
            struct timespec at = as_timespec(work->moves_at);
            pthread_cond_timedwait(&changed, &state, &at);
        } else {
            pthread_mutex_unlock(&state);
            for (struct move *move = work->moves + work->count; move-- > work->moves;) /* a batch has no order */
                memcpy((void *)move->to, (void *)move->from, move->size);
            pthread_mutex_lock(&state);
            struct work **link = &queue;
            while (*link != work) link = &(*link)->next;
            *link = work->next;
            free(work);
            pthread_cond_broadcast(&changed);
        }
    }
    return unused;
}

static void start_mover(void) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &monotonic);
    pthread_t thread;
    pthread_create(&thread, NULL, move_bytes, NULL);
}

static void enter(void) { pthread_mutex_lock(&context), pthread_mutex_lock(&state); }

/* The call takes until `at`. */
static CUresult leave(CUresult result, double at) {
    sim_counts.refusals += result != CUDA_SUCCESS;
    pthread_mutex_unlock(&state);
    pause_until(at);
    pthread_mutex_unlock(&context);
    return fatal ? fatal : result;
}

static int has_moved(double until) {
    for (struct work *work = queue; work && work->moves_at <= until; work = work->next)
        if (work->ends_at <= until) return 0;
    return 1;
}

static CUresult await_moves(double until) {
    pause_until(until);
    pthread_mutex_lock(&state);
    while (!has_moved(until)) pthread_cond_wait(&changed, &state);
    pthread_mutex_unlock(&state);
    return fatal;
}

/* When the stream's next work can start. */
static double ready_at(CUstream stream) {
    double unhindered = fmax(now(), stream->free_at), start = fmax(unhindered, stream->gate);
    stream->waited += start - unhindered;
    return start;
}

static void add_work(CUstream stream, double start, double end, CUdeviceptr *to, CUdeviceptr *from, size_t *sizes,
                     size_t count) {
    stream->free_at = end;
    if (!count) return;
    struct work *work = malloc(sizeof *work + count * sizeof(struct move)), **link = &queue;
    double bytes = 0;
    for (size_t at = 0; at < count; at++) work->moves[at] = (struct move){to[at], from[at], sizes[at]}, bytes += sizes[at];
    work->count = count, work->ends_at = end, work->moves_at = fmax(start, end - bytes / MOVER_BYTES_PER_SECOND);
    while (*link && (*link)->moves_at <= work->moves_at) link = &(*link)->next;
    work->next = *link, *link = work;
    pthread_cond_broadcast(&changed);
}

/* The first registration that ends after this address. */
static struct range *pinned_after(CUdeviceptr address) {
    size_t low = 0, high = registrations;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (pinned[middle].stop > address) high = middle;
        else low = middle + 1;
    }
    return pinned + low;
}

enum place { ELSEWHERE, PINNED, ACROSS_AN_EDGE };

static enum place place_of(CUdeviceptr address, size_t size) {
    struct range *range = pinned_after(address);
    if (range == pinned + registrations || range->start >= address + size) return ELSEWHERE;
    return range->start <= address && address + size <= range->stop ? PINNED : ACROSS_AN_EDGE;
}

static CUresult copy(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUstream stream, int is_batch) {
    enter();
    double returns_at = now() + count * sim_traits.submit_seconds, bytes[2] = {0, 0}, pageable = 0;
    for (size_t at = 0; at < count; at++) {
        enum place target = place_of(to[at], sizes[at]), source = place_of(from[at], sizes[at]);
        if (!to[at] || !from[at] || target == ACROSS_AN_EDGE || source == ACROSS_AN_EDGE)
            return leave(CUDA_ERROR_INVALID_VALUE, 0);
        *(target == PINNED ? &bytes[1] : source == PINNED ? &bytes[0] : &pageable) += sizes[at];
    }
    if (is_batch && !sim_traits.can_use_host_pointer && bytes[0] + bytes[1]) fatal = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (fatal) return leave(fatal, 0);
    double *bus = &bus_free_at[bytes[1] > bytes[0]], start = fmax(ready_at(stream), *bus);
    double seconds = sim_traits.scale * ((bytes[0] + bytes[1]) / sim_traits.bus_rate + pageable / sim_traits.pageable_rate);
    double end = *bus = fmax(start + seconds + count * sim_traits.piece_seconds, returns_at);
    add_work(stream, start, end, to, from, sizes, count);
    sim_counts.batches += is_batch, sim_counts.pieces += count;
    sim_counts.longest_batch = fmax(sim_counts.longest_batch, count);
    sim_counts.to_device_bytes += bytes[0], sim_counts.to_host_bytes += bytes[1], sim_counts.pageable_bytes += pageable;
    CUresult result = leave(CUDA_SUCCESS, returns_at);
    return pageable ? await_moves(end) : result; /* the caller's thread feeds a bounce buffer */
}

static CUresult copy_batch_13000(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                                 CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds, CUstream stream) {
    int is_valid = stream && stream != CU_STREAM_LEGACY && kinds && kinds <= count && !firsts[0];
    for (size_t kind = 0; is_valid && kind < kinds; kind++) {
        CUmemcpySrcAccessOrder order = attributes[kind].srcAccessOrder;
        is_valid = order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY &&
                   attributes[kind].flags <= CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE &&
                   (!kind || (firsts[kind - 1] < firsts[kind] && firsts[kind] < count));
    }
    return is_valid ? copy(to, from, sizes, count, stream, 1) : (enter(), leave(CUDA_ERROR_INVALID_VALUE, 0));
}

static CUresult copy_batch_12080(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                                 CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds, size_t *failed,
                                 CUstream stream) {
    *failed = SIZE_MAX;
    return copy_batch_13000(to, from, sizes, count, attributes, firsts, kinds, stream);
}

#undef cuGetProcAddress /* the name without a suffix has the first version's arguments */
CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags) {
    PFN_cuMemcpyBatchAsync_v12080 older = copy_batch_12080;
    PFN_cuMemcpyBatchAsync_v13000 newer = copy_batch_13000;
    *found = NULL;
    if (version > sim_traits.driver_version) return CUDA_ERROR_INVALID_VALUE;
    if (strcmp(name, "cuMemcpyBatchAsync") || version < 12080) return CUDA_ERROR_NOT_FOUND;
    *found = version < 13000 ? (void *)older : (void *)newer;
    return CUDA_SUCCESS;
}
const PFN_cuGetProcAddress_v11030 sim_checks_the_signature = cuGetProcAddress;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(&to, &from, &size, 1, stream, 0);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal == DEVICE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (device != DEVICE) return CUDA_ERROR_INVALID_DEVICE;
    if (attribute != CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) return CUDA_ERROR_INVALID_VALUE;
    *value = sim_traits.can_use_host_pointer;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = capture_mode;
    if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
    capture_mode = *mode, *mode = previous;
    return CUDA_SUCCESS;
}

static int breaks_a_capture(void) { return sim_is_capturing && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult cuMemHostRegister(void *memory, size_t size, unsigned int flags) {
    CUdeviceptr start = (CUdeviceptr)memory;
    enter();
    double returns_at = now() + size * sim_traits.scale / sim_traits.pin_rate;
    if (breaks_a_capture()) return leave(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 0);
    if (!size || size * sim_traits.scale >= LARGEST_REGISTRATION) return leave(CUDA_ERROR_INVALID_VALUE, 0);
    if (place_of(start, size) != ELSEWHERE) return leave(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 0);
    if (registrations == MOST_REGISTRATIONS) return leave(CUDA_ERROR_OUT_OF_MEMORY, 0);
    struct range *range = pinned_after(start);
    memmove(range + 1, range, (pinned + registrations++ - range) * sizeof *range);
    *range = (struct range){start, start + size};
    sim_counts.pinned_bytes += size;
    pthread_mutex_unlock(&state);
    madvise((void *)(start & -4096), size + start % 4096, MADV_POPULATE_WRITE);
    pthread_mutex_lock(&state);
    return leave(CUDA_SUCCESS, returns_at);
}

CUresult cuMemHostUnregister(void *memory) {
    enter();
    struct range *range = pinned_after((CUdeviceptr)memory), *end = pinned + registrations;
    if (breaks_a_capture()) return leave(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 0);
    if (range == end || range->start != (CUdeviceptr)memory) return leave(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 0);
    sim_counts.pinned_bytes -= range->stop - range->start;
    memmove(range, range + 1, (end - range - 1) * sizeof *range), registrations--;
    return leave(CUDA_SUCCESS, 0);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags) {
    enter();
    stream->gate = fmax(stream->gate, event->at);
    return leave(CUDA_SUCCESS, 0);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    enter();
    event->at = fmax(now(), fmax(stream->free_at, stream->gate));
    return leave(CUDA_SUCCESS, 0);
}

CUresult cuEventQuery(CUevent event) {
    pthread_mutex_lock(&state);
    int has_ended = now() >= event->at && has_moved(event->at);
    pthread_mutex_unlock(&state);
    return fatal ? fatal : has_ended ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) { return await_moves(event->at); }

CUresult cuStreamSynchronize(CUstream stream) { return await_moves(fmax(stream->free_at, stream->gate)); }

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    CUresult result = cuEventQuery(start);
    *milliseconds = 1e3 * (end->at - start->at);
    return result ? result : cuEventQuery(end);
}

/* Queue a kernel that takes this long and moves these bytes, if any. */
CUresult sim_launch(CUstream stream, double seconds, CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count) {
    enter();
    double start = ready_at(stream);
    add_work(stream, start, start + seconds, to, from, sizes, count);
    return leave(CUDA_SUCCESS, 0);
}

/* Make the device as new, and drop the work that has not begun. */
void sim_reset(void) {
    pthread_once(&started, start_mover);
    pthread_mutex_lock(&state);
    for (struct work *work = queue; work; work = work->next) work->count = 0, work->moves_at = 0;
    pthread_cond_broadcast(&changed);
    while (queue) pthread_cond_wait(&changed, &state);
    registrations = fatal = sim_is_capturing = bus_free_at[0] = bus_free_at[1] = 0;
    sim_counts = (struct counts){0};
    pthread_mutex_unlock(&state);
}
