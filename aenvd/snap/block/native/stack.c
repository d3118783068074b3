/* A stack of layers as one device. Safe to share between threads. */
#include "blocks.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define MAX_LAYERS 255
#define THROTTLE_STEP (1u << 20)
#define LOW_DISK_SPACE (256u << 20)
#define MARK_SIZE 16
#define UNUSED_ENTRY ((1ULL << 50) - 1)

/* The sealed layers of a stack. Their indexes are merged, so that a read costs the same at any depth. */
struct layers {
    struct map map;
    uint64_t size;
    uint32_t count;
    struct source sources[MAX_LAYERS + 1];
};

struct stack {
    pthread_rwlock_t lock;
    atomic_int users;
    uint64_t size;
    struct layers *sealed; /* NULL once the stack is closed */
    bool is_writable;
    struct writable top;
    struct source top_source;
    _Atomic uint64_t written;
    uint8_t mark[MARK_SIZE]; /* the first bytes of each placeholder sector; see `write_placeholders` */
};

/* Reads a file that only Python can read. -EINPROGRESS means that the read is deferred because the guest is
 * being paused, and must be answered with placeholders (aenvd/sandbox/instance/deferred_reads.py). */
typedef int read_callback(int64_t handle, uint8_t *buffer, uint64_t position, uint64_t length);
/* Waits a little for free space on the host's disk. Returns false if the write should fail instead. */
typedef bool wait_callback(struct stack *stack);
static read_callback *read_in_python;
static wait_callback *wait_in_python;

void set_callbacks(read_callback *read, wait_callback *wait)
{
    read_in_python = read;
    wait_in_python = wait;
}

struct layers *layers_new(uint64_t size)
{
    struct layers *layers = or_abort(calloc(1, sizeof *layers));
    layers->size = size;
    map_init(&layers->map, size);
    return layers;
}

void layers_free(struct layers *layers)
{
    map_free(&layers->map);
    free(layers);
}

/* Merges a layer's index, of `count` entries, over the layers added so far. Returns -EILSEQ if the index is
 * out of order, and -ERANGE if it points outside the layer's data, which ends at `data_end`. */
int layers_add(struct layers *layers, const struct source *source, const uint8_t *index, uint64_t count,
               uint64_t data_end)
{
    if (layers->count == MAX_LAYERS)
        return -EMLINK;
    layers->sources[++layers->count] = *source;
    for (uint64_t previous_end = 0, entry[2]; count--; index += sizeof entry) {
        memcpy(entry, index, sizeof entry);
        uint64_t start = (entry[0] & UNUSED_ENTRY) * SECTOR, length = (entry[0] >> 50) * SECTOR;
        if ((entry[0] & UNUSED_ENTRY) == UNUSED_ENTRY || !length)
            continue;
        bool zeroed = entry[1] >> 55 & 1;
        uint64_t position = zeroed ? ZEROS : (entry[1] & ((1ULL << 55) - 1)) * SECTOR;
        if (start < previous_end)
            return -EILSEQ;
        if (!zeroed && (position < HEADER_SIZE || position > data_end || length > data_end - position))
            return -ERANGE;
        previous_end = start + length;
        if (start < layers->size)
            map_put(&layers->map, start, previous_end > layers->size ? layers->size - start : length,
                    layers->count, position);
    }
    return 0;
}

/* Returns the number of extents. Copies them to `out` in order, if there are at most `capacity`. */
uint64_t layers_list(struct layers *layers, struct extent *out, uint64_t capacity)
{
    if (layers->map.extent_count <= capacity)
        FOR_EACH_EXTENT(extent, &layers->map)
            *out++ = *extent;
    return layers->map.extent_count;
}

/* Makes a read-only stack, which takes ownership of `sealed`. */
struct stack *stack_new(struct layers *sealed)
{
    struct stack *stack = or_abort(calloc(1, sizeof *stack));
    *stack = (struct stack){PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP, 1, sealed->size,
                            .sealed = sealed};
    return stack;
}

/* Puts a writable layer on top. This takes no lock, so call it before another thread has the stack. */
int stack_make_writable(struct stack *stack, const struct source *source, const char *log_path)
{
    int error = writable_open(&stack->top, source->fd, log_path, stack->size);
    stack->is_writable = !error;
    stack->top_source = *source;
    return error;
}

/* Loads what a killed worker wrote to the writable layer. Call it straight after `stack_make_writable`. */
int stack_replay_log(struct stack *stack)
{
    return writable_replay(&stack->top, stack->size);
}

uint64_t stack_size(const struct stack *stack)
{
    return stack->size;
}

bool stack_is_writable(const struct stack *stack)
{
    return stack->is_writable;
}

void stack_hold(struct stack *stack)
{
    stack->users++;
}

/* Drops one reference. `stack_close` must have been called before the last reference is dropped. */
void stack_release(struct stack *stack)
{
    if (--stack->users == 0)
        free(stack);
}

static int unlock_and_return(struct stack *stack, int result)
{
    pthread_rwlock_unlock(&stack->lock);
    return result;
}

/* After this call the stack uses none of its files. An unsealed layer stays on disk, with its log. */
void stack_close(struct stack *stack)
{
    pthread_rwlock_wrlock(&stack->lock);
    if (stack->sealed && stack->is_writable)
        writable_close(&stack->top);
    if (stack->sealed)
        layers_free(stack->sealed);
    stack->sealed = NULL;
    unlock_and_return(stack, 0);
}

static int check_range(const struct stack *stack, uint64_t offset, uint64_t length)
{
    return !stack->sealed ? -ENODEV : offset > stack->size || length > stack->size - offset ? -EINVAL : 0;
}

/* This function and `lock_for_writing` take the lock even when they return an error. */
static int lock_for_reading(struct stack *stack, uint64_t offset, uint64_t length)
{
    pthread_rwlock_rdlock(&stack->lock);
    return check_range(stack, offset, length);
}

static int lock_for_writing(struct stack *stack, uint64_t offset, uint64_t length)
{
    pthread_rwlock_wrlock(&stack->lock);
    int error = check_range(stack, offset, length);
    return error ? error : !stack->is_writable ? -EROFS : (offset | length) % SECTOR ? -EINVAL : 0;
}

static struct extent locate(const struct stack *stack, uint64_t start, uint64_t length, struct source *source)
{
    if (stack->is_writable) {
        struct extent extent = map_first(&stack->top.map, start, length);
        *source = stack->top_source;
        if (extent.source)
            return extent;
        length = extent.length;
    }
    struct extent extent = map_first(&stack->sealed->map, start, length);
    *source = stack->sealed->sources[extent.source];
    return extent;
}

static int read_source(struct source source, uint8_t *buffer, uint64_t position, uint64_t length)
{
    if (source.fd < 0)
        return read_in_python(source.handle, buffer, position, length);
    for (uint64_t done = 0; done < length;) {
        ssize_t count = pread(source.fd, buffer + done, length - done, position + done);
        if (count == 0 || (count < 0 && errno != EINTR))
            return count ? -errno : -EIO;
        done += count < 0 ? 0 : count;
    }
    return 0;
}

void stack_set_mark(struct stack *stack, const uint8_t *mark)
{
    memcpy(stack->mark, mark, MARK_SIZE);
}

/* Fills each sector with the stack's mark and the sector's offset on the disk. The daemon later finds the
 * marks in the guest's saved memory, and puts the real sectors there. */
static int write_placeholders(const struct stack *stack, uint8_t *buffer, uint64_t offset, uint64_t length)
{
    if ((offset | length) % SECTOR)
        return -EINVAL;
    memset(buffer, 0, length);
    for (uint64_t done = 0; done < length; done += SECTOR)
        memcpy(mempcpy(buffer + done, stack->mark, MARK_SIZE), &(uint64_t){offset + done}, sizeof offset);
    return 0;
}

int stack_read(struct stack *stack, uint64_t offset, uint8_t *buffer, uint64_t length)
{
    int error = lock_for_reading(stack, offset, length);
    for (uint64_t done = 0; !error && done < length;) {
        struct source source;
        struct extent extent = locate(stack, offset + done, length - done, &source);
        if (extent.position == ZEROS) {
            memset(buffer + done, 0, extent.length);
        } else if (source.may_stall) {
            /* Read without the lock, so that a slow store blocks only the reads that need it. */
            pthread_rwlock_unlock(&stack->lock);
            int failed = read_source(source, buffer + done, extent.position, extent.length);
            if (failed == -EINPROGRESS)
                failed = write_placeholders(stack, buffer + done, extent.start, extent.length);
            error = lock_for_reading(stack, offset, length);
            error = failed ? failed : error;
        } else {
            error = read_source(source, buffer + done, extent.position, extent.length);
        }
        done += extent.length;
    }
    return unlock_and_return(stack, error);
}

static int read_cached(struct source source, uint8_t *buffer, uint64_t position, uint64_t length)
{
    if (source.fd < 0)
        return -EAGAIN;
    ssize_t count = preadv2(source.fd, &(struct iovec){buffer, length}, 1, position, RWF_NOWAIT);
    /* Some filesystems, such as tmpfs, cannot say whether a read would wait. */
    if (count < 0 && errno == EOPNOTSUPP)
        return read_source(source, buffer, position, length);
    return count == (ssize_t)length ? 0 : -EAGAIN;
}

/* Reads without waiting for a disk or a store. Returns -EAGAIN if part of the range is not in the host's page
 * cache; the caller must then use `stack_read`. */
int stack_read_cached(struct stack *stack, uint64_t offset, uint8_t *buffer, uint64_t length)
{
    int error = lock_for_reading(stack, offset, length);
    for (uint64_t done = 0; !error && done < length;) {
        struct source source;
        struct extent extent = locate(stack, offset + done, length - done, &source);
        if (extent.position == ZEROS)
            memset(buffer + done, 0, extent.length);
        else
            error = read_cached(source, buffer + done, extent.position, extent.length);
        done += extent.length;
    }
    return unlock_and_return(stack, error);
}

/* Puts the range's pages in a pipe without copying them. After any failure the caller should try
 * `stack_read`, which can also read what cannot be spliced. */
int stack_splice(struct stack *stack, uint64_t offset, int pipe, uint64_t length)
{
    static _Alignas(4096) uint8_t zeros[64 << 10];
    int error = lock_for_reading(stack, offset, length);
    for (uint64_t done = 0; !error && done < length;) {
        struct source source;
        struct extent extent = locate(stack, offset + done, length - done, &source);
        struct iovec some_zeros = {zeros, extent.length < sizeof zeros ? extent.length : sizeof zeros};
        ssize_t count = extent.position == ZEROS
                            ? vmsplice(pipe, &some_zeros, 1, SPLICE_F_NONBLOCK)
                            : splice(source.fd, &(loff_t){extent.position}, pipe, NULL, extent.length,
                                     SPLICE_F_NONBLOCK);
        error = count > 0 ? 0 : -EIO;
        done += count;
    }
    return unlock_and_return(stack, error);
}

static bool is_disk_full(int error)
{
    return error == -ENOSPC || error == -EDQUOT;
}

/* Waits for free space if `error` says that the host's disk is full, since a guest that saw its write fail
 * would drop the data. Every write is safe to repeat. */
static bool should_retry(struct stack *stack, int error)
{
    return is_disk_full(error) && wait_in_python(stack);
}

/* Slows a guest's writes when the host's disk is nearly full, so that the daemon can pause the guest while
 * there is still space. */
static void throttle(struct stack *stack, uint64_t length)
{
    struct statvfs disk;
    uint64_t before = atomic_fetch_add(&stack->written, length);
    if (before / THROTTLE_STEP != (before + length) / THROTTLE_STEP &&
        !fstatvfs(stack->top_source.fd, &disk) && (uint64_t)disk.f_bavail * disk.f_frsize < LOW_DISK_SPACE)
        usleep(100 * 1000);
}

static int write_once(struct stack *stack, uint64_t offset, const uint8_t *data, uint64_t length)
{
    int error = lock_for_writing(stack, offset, length);
    return unlock_and_return(stack, error ? error : writable_write(&stack->top, offset, data, length));
}

int stack_write(struct stack *stack, uint64_t offset, const uint8_t *data, uint64_t length)
{
    int error;
    throttle(stack, length);
    do
        error = write_once(stack, offset, data, length);
    while (should_retry(stack, error));
    return error;
}

/* Writes without waiting for free space. Returns -EAGAIN if the host's disk is full; the caller must then use
 * `stack_write`. */
int stack_write_if_room(struct stack *stack, uint64_t offset, const uint8_t *data, uint64_t length)
{
    throttle(stack, length);
    int error = write_once(stack, offset, data, length);
    return is_disk_full(error) ? -EAGAIN : error;
}

int stack_discard(struct stack *stack, uint64_t offset, uint64_t length)
{
    int error;
    do {
        error = lock_for_writing(stack, offset, length);
        error = unlock_and_return(stack, error ? error : writable_discard(&stack->top, offset, length));
    } while (should_retry(stack, error));
    return error;
}

int stack_has_changes(struct stack *stack)
{
    int error = lock_for_writing(stack, 0, 0);
    return unlock_and_return(stack, error ? error : stack->top.map.extent_count > 0);
}

/* Seals the writable layer, and sends later writes to `next_source`. On failure nothing has changed. */
int stack_seal(struct stack *stack, const uint8_t *trailer, const struct source *next_source,
               const char *next_log)
{
    struct writable next;
    int error = lock_for_writing(stack, 0, 0);
    if (!error && stack->sealed->count == MAX_LAYERS)
        error = -EMLINK;
    if (error || (error = writable_open(&next, next_source->fd, next_log, stack->size)))
        return unlock_and_return(stack, error);
    if ((error = writable_seal(&stack->top, trailer))) {
        writable_close(&next);
        return unlock_and_return(stack, error);
    }
    struct layers *sealed = stack->sealed;
    sealed->sources[++sealed->count] = stack->top_source;
    FOR_EACH_EXTENT(extent, &stack->top.map)
        map_put(&sealed->map, extent->start, extent->length, sealed->count, extent->position);
    writable_close(&stack->top);
    stack->top = next;
    stack->top_source = *next_source;
    return unlock_and_return(stack, 0);
}

/* Replaces the stack's sealed layers with `sealed`, which must have the same content. Takes ownership of
 * `sealed`. */
int stack_replace(struct stack *stack, struct layers *sealed)
{
    pthread_rwlock_wrlock(&stack->lock);
    struct layers *unused = stack->sealed ? stack->sealed : sealed;
    if (stack->sealed)
        stack->sealed = sealed;
    int error = unlock_and_return(stack, unused == sealed ? -ENODEV : 0);
    layers_free(unused);
    return error;
}
