/* Exports stacks as block devices, through the kernel's ublk driver. It needs Linux 6.5.
 *
 * Each device has one queue and one thread, which serves every read whose data is in the host's page cache. A
 * read that would wait for a disk or a store goes to a helper thread, so that it blocks no other request. So
 * does a write that must wait for room on the host's disk.
 *
 * A request's data is copied with pread and pwrite on the device's character file. So a queue needs only one
 * buffer however deep it is, and an idle device costs almost no memory.
 *
 * When a device's server dies, the kernel *quiesces* the device: it holds new requests, and those that were
 * unanswered, until a successor recovers the device or someone stops it. */
#include "blocks.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/capability.h>
#include <linux/ublk_cmd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Debian 12's kernel headers are too old to define these. */
#ifndef UBLK_F_USER_COPY
#define UBLK_F_USER_COPY (1ULL << 7)
#define UBLK_TAG_OFF 25
#endif
#define CONTROL_QUERY(number) _IOR('u', number, struct ublksrv_ctrl_cmd)
#define CONTROL_COMMAND(number) _IOWR('u', number, struct ublksrv_ctrl_cmd)
#define QUEUE_COMMAND(number) _IOWR('u', number, struct ublksrv_io_cmd)

/* The number of requests in flight, each identified by a tag. It is more than Firecracker sends to one drive
 * at once, so slow reads never take every tag. */
#define DEPTH 128
#define MAX_REQUEST (1u << 20)
#define MAX_DISCARD (1u << 30)
/* A request is copied in pieces of this size, which stay in the CPU's cache. */
#define BUFFER_SIZE (128u << 10)
#define HELPER_IDLE_SECONDS 10
/* A queue is *deep* from when this many requests arrive together, until two in a row have arrived alone. */
#define DEEP_REQUESTS 4
/* How long a dead server's device may take to be quiesced. That is usually at once, but Linux 6.5 and 6.6
 * look every 5 seconds, and some later kernels wait for a request's 30-second timeout if every tag is in
 * use. */
#define QUIESCE_SECONDS 40
#define QUIESCE_POLL_MS 10
#define FEATURES (UBLK_F_USER_COPY | UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE)
#define HELPERS_FINISHED DEPTH /* marks the ring's completion for `wake_fd`; no request has this tag */

/* A read or a write that has been passed to a helper thread. */
struct slow_request {
    struct slow_request *next;
    struct queue *queue;
    int result;
};

struct queue {
    struct queue *next;
    int device, fd, wake_fd;
    uint64_t size;
    struct stack *_Atomic stack; /* NULL until `ublk_attach`; meanwhile the device reads as zeros */
    const struct ublksrv_io_desc *requests; /* by tag */
    struct slow_request slow_requests[DEPTH]; /* by tag */
    struct slow_request *finished;            /* what helpers have done; guarded by `helpers_lock` */
    struct io_uring ring;
    uint8_t *buffer;
    bool is_deep, last_was_alone;
};

static pthread_mutex_t queues_lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue *queues;

static pthread_mutex_t helpers_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t helper_wanted = PTHREAD_COND_INITIALIZER;
static struct slow_request *unclaimed;
static int idle_helpers; /* excludes the helpers that are reserved for the requests in `unclaimed` */

static void prepare_command(struct io_uring_sqe *entry, int fd, uint32_t command, const void *body,
                            size_t size)
{
    io_uring_prep_rw(IORING_OP_URING_CMD, entry, fd, NULL, 0, 0);
    entry->cmd_op = command;
    memcpy((uint8_t *)entry + offsetof(struct io_uring_sqe, cmd), body, size);
}

/* Sends one command to the ublk driver, and waits for the result. */
static int control(uint32_t command, int device, void *buffer, uint16_t length, uint64_t argument)
{
    struct ublksrv_ctrl_cmd body = {
        .dev_id = device, .queue_id = -1, .len = length, .addr = (uintptr_t)buffer, .data = {argument}};
    struct io_uring ring;
    struct io_uring_cqe *completion = NULL;
    int fd = open("/dev/ublk-control", O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int result = io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);
    if (!result) {
        prepare_command(io_uring_get_sqe(&ring), fd, command, &body, sizeof body);
        result = io_uring_submit(&ring);
        while ((result > 0 || result == -EINTR) && (result = io_uring_wait_cqe(&ring, &completion)))
            continue;
        result = completion ? completion->res : result;
        io_uring_queue_exit(&ring);
    }
    close(fd);
    return result;
}

/* Deletes a device, and returns once no process has it open. The caller need not be the device's server. */
int ublk_delete(int device)
{
    return control(CONTROL_COMMAND(UBLK_CMD_DEL_DEV), device, NULL, 0, 0);
}

/* Fails a device's requests, present and future. A process that waits for one cannot exit before that. */
int ublk_stop(int device)
{
    return control(CONTROL_COMMAND(UBLK_CMD_STOP_DEV), device, NULL, 0, 0);
}

/* Adds a device, and returns its number. The kernel stores `mark` with the device, so that the daemon can
 * find its own devices after a crash. */
int ublk_add(uint64_t mark)
{
    struct ublksrv_ctrl_dev_info info = {.nr_hw_queues = 1, .queue_depth = DEPTH,
                                         .max_io_buf_bytes = MAX_REQUEST, .dev_id = -1,
                                         .flags = FEATURES, .ublksrv_flags = mark};
    int error = control(CONTROL_COMMAND(UBLK_CMD_ADD_DEV), -1, &info, sizeof info, 0);
    if (!error && (info.flags & FEATURES) != FEATURES) { /* an older kernel silently drops flags */
        ublk_delete(info.dev_id);
        return -EOPNOTSUPP;
    }
    return error ? error : (int)info.dev_id;
}

static int get_info(int device, struct ublksrv_ctrl_dev_info *info)
{
    return control(CONTROL_QUERY(UBLK_CMD_GET_DEV_INFO), device, info, sizeof *info, 0);
}

int ublk_has_mark(int device, uint64_t mark)
{
    struct ublksrv_ctrl_dev_info info;
    int error = get_info(device, &info);
    return error ? error : info.ublksrv_flags == mark;
}

/* Whether the device is quiesced, or is about to be because its server has died. */
int ublk_awaits_server(int device)
{
    struct ublksrv_ctrl_dev_info info;
    int error = get_info(device, &info);
    if (error)
        return error;
    return info.state == UBLK_S_DEV_QUIESCED ||
           (info.state == UBLK_S_DEV_LIVE && kill(info.ublksrv_pid, 0) && errno == ESRCH);
}

/* Carries out the read or write with this tag. Returns the request's length, or a negative errno. */
static int transfer(struct queue *queue, int tag, uint8_t *buffer, bool may_wait)
{
    const struct ublksrv_io_desc *request = &queue->requests[tag];
    struct stack *stack = queue->stack;
    uint64_t offset = request->start_sector * SECTOR, length = (uint64_t)request->nr_sectors * SECTOR;
    off_t data = UBLKSRV_IO_BUF_OFFSET + ((off_t)tag << UBLK_TAG_OFF);
    for (uint64_t done = 0; done < length; done += BUFFER_SIZE) {
        ssize_t piece = length - done < BUFFER_SIZE ? length - done : BUFFER_SIZE;
        int error = 0;
        if (ublksrv_get_op(request) == UBLK_IO_OP_WRITE) {
            error = !stack || pread(queue->fd, buffer, piece, data + done) != piece
                        ? -EIO
                        : (may_wait ? stack_write : stack_write_if_room)(stack, offset + done, buffer, piece);
        } else {
            if (stack)
                error = (may_wait ? stack_read : stack_read_cached)(stack, offset + done, buffer, piece);
            else
                memset(buffer, 0, piece);
            if (!error && pwrite(queue->fd, buffer, piece, data + done) != piece)
                error = -EIO;
        }
        if (error)
            return error;
    }
    return length;
}

/* Waits for a slow request to carry out. Returns NULL after HELPER_IDLE_SECONDS without one. The caller must
 * hold `helpers_lock`. */
static struct slow_request *claim_request(void)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += HELPER_IDLE_SECONDS;
    while (!unclaimed)
        if (pthread_cond_timedwait(&helper_wanted, &helpers_lock, &deadline) && !unclaimed)
            return NULL;
    struct slow_request *slow = unclaimed;
    unclaimed = slow->next;
    return slow;
}

static uint8_t *new_buffer(void)
{
    void *buffer = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return or_abort(buffer == MAP_FAILED ? NULL : buffer);
}

static void set_policy(int policy)
{
    sched_setscheduler(0, policy, &(struct sched_param){0});
}

static void *run_helper(void *unused)
{
    set_policy(SCHED_OTHER); /* the thread may have been started by a deep queue's */
    uint8_t *buffer = new_buffer();
    pthread_mutex_lock(&helpers_lock);
    for (struct slow_request *slow; (slow = claim_request());) {
        struct queue *queue = slow->queue;
        pthread_mutex_unlock(&helpers_lock);
        slow->result = transfer(queue, slow - queue->slow_requests, buffer, true);
        pthread_mutex_lock(&helpers_lock);
        /* Wake the queue's thread while holding the lock: once that thread has collected this request, it
         * may free the queue. */
        if (!queue->finished)
            eventfd_write(queue->wake_fd, 1);
        slow->next = queue->finished;
        queue->finished = slow;
        idle_helpers++;
    }
    idle_helpers--;
    pthread_mutex_unlock(&helpers_lock);
    munmap(buffer, BUFFER_SIZE);
    return unused;
}

static int start_thread(void *(*function)(void *), void *argument)
{
    pthread_t thread;
    int error = pthread_create(&thread, NULL, function, argument);
    return error ? -error : -pthread_detach(thread);
}

/* Returns false if no helper thread is idle and none can be started. */
static bool pass_to_helper(struct queue *queue, int tag)
{
    pthread_mutex_lock(&helpers_lock);
    if (!idle_helpers && !start_thread(run_helper, NULL))
        idle_helpers++;
    bool passed = idle_helpers > 0;
    if (passed) {
        idle_helpers--;
        queue->slow_requests[tag] = (struct slow_request){unclaimed, queue, 0};
        unclaimed = &queue->slow_requests[tag];
    }
    pthread_mutex_unlock(&helpers_lock);
    pthread_cond_signal(&helper_wanted);
    return passed;
}

static void send_command(struct queue *queue, uint32_t number, int tag, int result)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
    struct ublksrv_io_cmd body = {.tag = tag, .result = result};
    prepare_command(entry, queue->fd, QUEUE_COMMAND(number), &body, sizeof body);
    io_uring_sqe_set_data64(entry, tag);
}

static void handle_request(struct queue *queue, int tag)
{
    const struct ublksrv_io_desc *request = &queue->requests[tag];
    struct stack *stack = queue->stack;
    int result = -EOPNOTSUPP;
    switch (ublksrv_get_op(request)) {
    case UBLK_IO_OP_READ: case UBLK_IO_OP_WRITE:
        result = transfer(queue, tag, queue->buffer, false);
        if (result == -EAGAIN && pass_to_helper(queue, tag))
            return;
        if (result == -EAGAIN)
            result = transfer(queue, tag, queue->buffer, true);
        break;
    case UBLK_IO_OP_DISCARD: case UBLK_IO_OP_WRITE_ZEROES:
        result = stack ? stack_discard(stack, request->start_sector * SECTOR,
                                       (uint64_t)request->nr_sectors * SECTOR)
                       : -EIO;
    }
    send_command(queue, UBLK_IO_COMMIT_AND_FETCH_REQ, tag, result);
}

static void watch_helpers(struct queue *queue)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
    io_uring_prep_poll_add(entry, queue->wake_fd, POLLIN);
    io_uring_sqe_set_data64(entry, HELPERS_FINISHED);
}

/* Reports the requests that helpers have finished. The queue's own thread must do this, since the kernel
 * accepts a result only from the thread that fetched the request. */
static void commit_slow_requests(struct queue *queue)
{
    eventfd_t count;
    eventfd_read(queue->wake_fd, &count);
    pthread_mutex_lock(&helpers_lock);
    for (; queue->finished; queue->finished = queue->finished->next)
        send_command(queue, UBLK_IO_COMMIT_AND_FETCH_REQ, queue->finished - queue->slow_requests,
                     queue->finished->result);
    pthread_mutex_unlock(&helpers_lock);
    watch_helpers(queue);
}

/* If the queue's thread shares a CPU with a VMM that is submitting many requests, it would preempt that VMM
 * every few requests. SCHED_BATCH lets the VMM finish first, but could delay a lone request. */
static void adapt_to_depth(struct queue *queue, unsigned arrived)
{
    bool is_alone = arrived == 1;
    bool is_deep = queue->is_deep ? !(is_alone && queue->last_was_alone) : arrived >= DEEP_REQUESTS;
    if (is_deep != queue->is_deep)
        set_policy(is_deep ? SCHED_BATCH : SCHED_OTHER);
    queue->is_deep = is_deep;
    queue->last_was_alone = is_alone;
}

/* Serves requests until the device is deleted. The kernel then fails the pending fetch of every tag. */
static void serve(struct queue *queue)
{
    watch_helpers(queue);
    for (int live_tags = DEPTH; live_tags;) {
        int result = io_uring_submit_and_wait(&queue->ring, 1);
        if (result < 0 && result != -EINTR)
            usleep(1000); /* the kernel is short of memory; the entries stay queued for the next try */
        unsigned head, seen = 0;
        struct io_uring_cqe *completion;
        io_uring_for_each_cqe(&queue->ring, head, completion) {
            seen++;
            if (completion->user_data == HELPERS_FINISHED)
                commit_slow_requests(queue);
            else if (completion->res < 0)
                live_tags--;
            else
                handle_request(queue, completion->user_data);
        }
        io_uring_cq_advance(&queue->ring, seen);
        adapt_to_depth(queue, seen);
    }
}

/* Drops CAP_SYS_ADMIN in the calling thread only. The kernel does not scan a device for partitions if its
 * server lacks that capability, so the host never parses what a guest has written. */
static int drop_admin_capability(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (syscall(SYS_capget, &header, sets))
        return -errno;
    sets[0].effective &= ~(1u << CAP_SYS_ADMIN);
    return syscall(SYS_capset, &header, sets) ? -errno : 0;
}

static int open_queue(struct queue *queue)
{
    char path[32];
    snprintf(path, sizeof path, "/dev/ublkc%d", queue->device);
    if ((queue->fd = open(path, O_RDWR | O_CLOEXEC)) < 0 ||
        (queue->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return -errno;
    unsigned flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_SUBMIT_ALL;
    int error = io_uring_queue_init(DEPTH + 1, &queue->ring, flags);
    if (error) {
        queue->ring.ring_fd = -1;
        return error;
    }
    if ((error = drop_admin_capability()))
        return error;
    for (int tag = 0; tag < DEPTH; tag++)
        send_command(queue, UBLK_IO_FETCH_REQ, tag, -1);
    int submitted = io_uring_submit(&queue->ring);
    struct io_uring_cqe *failure;
    if (submitted != DEPTH)
        return submitted < 0 ? submitted : -ENOMEM;
    if (!io_uring_peek_cqe(&queue->ring, &failure))
        return failure->res;
    /* Map the requests last. Before Linux 6.15, if a successor is killed when it has mapped them but fetched
     * none, no other process can ever map them. */
    queue->requests = mmap(NULL, DEPTH * sizeof *queue->requests, PROT_READ, MAP_SHARED, queue->fd, 0);
    return queue->requests == MAP_FAILED ? -errno : 0;
}

static void close_queue(struct queue *queue)
{
    if (queue->ring.ring_fd >= 0)
        io_uring_queue_exit(&queue->ring);
    if (queue->requests != MAP_FAILED)
        munmap((void *)queue->requests, DEPTH * sizeof *queue->requests);
    close(queue->wake_fd);
    close(queue->fd);
    if (queue->stack)
        stack_release(queue->stack);
    munmap(queue->buffer, BUFFER_SIZE);
    free(queue);
}

/* Returns the list's link to the device's queue, or its final NULL link. The caller must hold
 * `queues_lock`. */
static struct queue **find_queue(int device)
{
    struct queue **link = &queues;
    while (*link && (*link)->device != device)
        link = &(*link)->next;
    return link;
}

struct start {
    int device, error;
    uint64_t size;
    struct stack *stack;
    sem_t done;
};

static void *run_queue(void *argument)
{
    struct start *start = argument;
    struct queue *queue = or_abort(malloc(sizeof *queue));
    *queue = (struct queue){.device = start->device, .fd = -1, .wake_fd = -1, .size = start->size,
                            .requests = MAP_FAILED, .ring.ring_fd = -1, .buffer = new_buffer()};
    if ((queue->stack = start->stack))
        stack_hold(start->stack);
    int error = start->error = open_queue(queue);
    if (!error) {
        pthread_mutex_lock(&queues_lock);
        *find_queue(queue->device) = queue;
        pthread_mutex_unlock(&queues_lock);
    }
    sem_post(&start->done);
    if (!error) {
        serve(queue);
        pthread_mutex_lock(&queues_lock);
        *find_queue(queue->device) = queue->next;
        pthread_mutex_unlock(&queues_lock);
    }
    close_queue(queue); /* the kernel cannot reuse the device's number until the queue is closed */
    return NULL;
}

/* Starts the device's thread, and waits until that has asked the kernel for requests. */
static int start_queue(int device, uint64_t size, struct stack *stack)
{
    struct start start = {.device = device, .size = size, .stack = stack};
    sem_init(&start.done, 0, 0);
    int error = start_thread(run_queue, &start);
    while (!error && sem_wait(&start.done))
        continue;
    return error ? error : start.error;
}

/* Starts a thread in this process that serves a device from `ublk_add`, until the device is deleted. */
int ublk_start(int device, uint64_t size)
{
    /* The device declares no volatile cache, so it gets no flushes. A flush would wait for no more than a
     * write does: both are done once the data is in the host's page cache. */
    struct ublk_params parameters = {
        .len = sizeof parameters,
        .types = UBLK_PARAM_TYPE_BASIC | UBLK_PARAM_TYPE_DISCARD,
        .basic = {.logical_bs_shift = 9, .physical_bs_shift = 12, .io_opt_shift = 12, .io_min_shift = 9,
                  .max_sectors = MAX_REQUEST / SECTOR, .dev_sectors = size / SECTOR},
        .discard = {.discard_granularity = 4096, .max_discard_sectors = MAX_DISCARD / SECTOR,
                    .max_write_zeroes_sectors = MAX_DISCARD / SECTOR, .max_discard_segments = 1}};
    int error = control(CONTROL_COMMAND(UBLK_CMD_SET_PARAMS), device, &parameters, sizeof parameters, 0);
    if (error || (error = start_queue(device, size, NULL)))
        return error;
    return control(CONTROL_COMMAND(UBLK_CMD_START_DEV), device, NULL, 0, getpid());
}

static int start_recovery(int device)
{
    for (int waited_ms = 0; waited_ms < QUIESCE_SECONDS * 1000; waited_ms += QUIESCE_POLL_MS) {
        int awaits_server = ublk_awaits_server(device);
        if (awaits_server <= 0)
            return awaits_server ? awaits_server : -ENXIO;
        int error = control(CONTROL_COMMAND(UBLK_CMD_START_USER_RECOVERY), device, NULL, 0, 0);
        /* Before Linux 6.15, EINVAL means that an earlier successor took this step and was then killed. */
        if (error != -EBUSY)
            return error == -EINVAL ? 0 : error;
        usleep(QUIESCE_POLL_MS * 1000);
    }
    return -EBUSY;
}

/* Serves a device whose server has died. `stack` is NULL if the device had none yet. The stack cannot be
 * attached afterwards, since the requests that the kernel has held arrive at once. */
int ublk_recover(int device, uint64_t size, struct stack *stack)
{
    int error = start_recovery(device);
    if (error || (error = start_queue(device, size, stack)))
        return error;
    return control(CONTROL_COMMAND(UBLK_CMD_END_USER_RECOVERY), device, NULL, 0, getpid());
}

/* Gives a started device its stack, which cannot be changed later. Returns -EMEDIUMTYPE if the device and the
 * stack differ in size. */
int ublk_attach(int device, struct stack *stack)
{
    pthread_mutex_lock(&queues_lock);
    struct queue *queue = *find_queue(device);
    int error = !queue ? -ENXIO : queue->stack ? -EBUSY : queue->size != stack_size(stack) ? -EMEDIUMTYPE : 0;
    if (!error) {
        stack_hold(stack);
        queue->stack = stack;
    }
    pthread_mutex_unlock(&queues_lock);
    return error;
}

/* Deletes the devices that this process serves. */
void ublk_delete_served(void)
{
    for (int device = 0; device >= 0;) {
        pthread_mutex_lock(&queues_lock);
        device = queues ? queues->device : -1;
        pthread_mutex_unlock(&queues_lock);
        if (device >= 0 && ublk_delete(device))
            return;
    }
}
