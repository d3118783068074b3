/* A process's output: from its pipes into rings, and from the rings to attached connections. */
#include "process.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIRST_UNDELIVERED UINT64_MAX

/* How much can be read in one piece without overwriting what a reader still needs. */
static size_t room(const struct process *p, int stream)
{
    const struct output *output = &p->outputs[stream];
    uint64_t needed_from = output->end;
    for (const struct reader *r = p->readers; r; r = r->next)
        needed_from = MIN(needed_from, r->offsets[stream]);
    return MIN(RING_SIZE - (output->end - needed_from), RING_SIZE - output->end % RING_SIZE);
}

/* Returns whether the stream may have more to give at once. */
static bool fill_ring(struct process *p, int stream)
{
    struct output *output = &p->outputs[stream];
    if (output->fd < 0)
        return false;
    size_t wanted = room(p, stream);
    if (wanted == 0)
        return true;
    if (!output->ring)
        output->ring = resize(NULL, RING_SIZE);
    ssize_t count = read(output->fd, output->ring + output->end % RING_SIZE, wanted);
    if (count > 0)
        output->end += count;
    else if (count == 0 || errno != EAGAIN)
        close_and_clear(&output->fd);
    return count > 0;
}

/* Kills the process if its time is up. Returns how long a poll may sleep. */
static int enforce_deadline(struct process *p)
{
    if (!p->deadline_ms || p->exited)
        return -1;
    int64_t left = p->deadline_ms - monotonic_ms();
    if (left > 0)
        return MIN(left, INT_MAX);
    kill(p->pid, SIGKILL);
    return -1;
}

/* Descendants that outlive a killed process keep its pipes; closing them would kill those too. */
static void discard_remaining_output(struct process *p)
{
    struct pollfd fds[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        fds[i] = (struct pollfd){.fd = p->outputs[i].fd, .events = POLLIN};
        p->outputs[i].fd = -1;
    }
    if (p->terminal)
        close_and_clear(&fds[0].fd);
    close_and_clear(&p->wake);
    release_process(p);
    pthread_mutex_unlock(&process_lock);

    char discarded[8192];
    while (fds[0].fd >= 0 || fds[1].fd >= 0) {
        poll(fds, STREAMS, -1);
        for (int i = 0; i < STREAMS; i++)
            if (fds[i].revents && read(fds[i].fd, discarded, sizeof discarded) <= 0)
                close_and_clear(&fds[i].fd);
    }
}

void *pump_output(void *process)
{
    struct process *p = process;
    uint64_t bytes_at_exit = 0;
    pthread_mutex_lock(&process_lock);
    for (;;) {
        uint64_t before = p->outputs[0].end + p->outputs[1].end;
        bool more = fill_ring(p, 0);
        more |= fill_ring(p, 1);
        uint64_t bytes = p->outputs[0].end + p->outputs[1].end;
        if (!p->exited)
            bytes_at_exit = bytes;
        /* A command ends when its pipes close; a terminal or a killed one, when they run dry. */
        bool impatient = p->exited && (p->terminal || WIFSIGNALED(p->status));
        p->finished = impatient ? !more || bytes - bytes_at_exit > RING_SIZE
                                : p->exited && p->outputs[0].fd < 0 && p->outputs[1].fd < 0;
        for (struct reader *r = p->readers; r && (p->finished || bytes != before); r = r->next)
            eventfd_write(r->wake, 1);
        if (p->finished)
            break;

        struct pollfd fds[STREAMS + 1] = {[STREAMS] = {.fd = p->wake, .events = POLLIN}};
        for (int i = 0; i < STREAMS; i++)
            fds[i] = (struct pollfd){.fd = room(p, i) ? p->outputs[i].fd : -1, .events = POLLIN};
        int timeout = impatient && bytes != before ? 0 : enforce_deadline(p);
        pthread_mutex_unlock(&process_lock);
        poll(fds, STREAMS + 1, timeout);
        if (fds[STREAMS].revents)
            eventfd_read(fds[STREAMS].fd, &(eventfd_t){0});
        pthread_mutex_lock(&process_lock);
    }
    discard_remaining_output(p);
    return NULL;
}

void add_reader(struct process *p, struct reader *reader)
{
    for (int i = 0; i < STREAMS; i++) {
        const struct output *output = &p->outputs[i];
        uint64_t oldest = output->end - (output->ring ? MIN(output->end, RING_SIZE) : 0);
        uint64_t wanted = reader->offsets[i] == FIRST_UNDELIVERED ? output->delivered : reader->offsets[i];
        reader->offsets[i] = MAX(oldest, MIN(wanted, output->end));
    }
    reader->next = p->readers;
    p->readers = reader;
}

static void remove_reader(struct process *p, struct reader *reader)
{
    struct reader **link = &p->readers;
    while (*link != reader)
        link = &(*link)->next;
    *link = reader->next;
    if (!p->finished) {
        eventfd_write(p->wake, 1);
    } else if (p->fetched_ms && !p->readers) {
        /* Thousands of commands a minute must not each keep their rings. */
        for (int i = 0; i < STREAMS; i++) {
            free(p->outputs[i].ring);
            p->outputs[i].ring = NULL;
        }
    }
}

/* Queues one piece of a stream for the reader. Returns whether there was any. */
static bool queue_output(struct connection *c, struct process *p, struct reader *reader, int stream)
{
    struct output *output = &p->outputs[stream];
    uint64_t offset = reader->offsets[stream];
    size_t size = MIN(MIN(output->end - offset, RING_SIZE - offset % RING_SIZE), CHUNK_SIZE);
    if (size == 0)
        return false;
    if (room(p, stream) == 0 && !p->finished)
        eventfd_write(p->wake, 1);
    begin_reply(c, ITEM);
    put_number(c, stream);
    put_number(c, offset);
    put_bytes(c, output->ring + offset % RING_SIZE, size);
    end_reply(c);
    reader->offsets[stream] += size;
    output->delivered = MAX(output->delivered, offset + size);
    return true;
}

int stream_output(struct connection *c, struct process *p, struct reader *reader)
{
    begin_reply(c, ITEM);
    put_number(c, p->pid);
    put_number(c, p->terminal);
    end_reply(c);
    bool finished = false;
    for (;;) {
        pthread_mutex_lock(&process_lock);
        bool any = queue_output(c, p, reader, 0);
        any |= queue_output(c, p, reader, 1);
        finished = p->finished && !any;
        pthread_mutex_unlock(&process_lock);
        if (finished || !send_replies(c) || (!any && !wait_for(c, reader->wake, POLLIN)))
            break;
        eventfd_read(reader->wake, &(eventfd_t){0});
    }
    pthread_mutex_lock(&process_lock);
    if (finished) {
        if (!p->fetched_ms)
            p->fetched_ms = monotonic_ms();
        begin_reply(c, DONE);
        put_number(c, p->status);
        end_reply(c);
    }
    remove_reader(p, reader);
    pthread_mutex_unlock(&process_lock);
    return finished ? 0 : ECONNRESET;
}

int handle_attach(struct connection *c)
{
    pid_t pid = take_number(c);
    struct reader reader = {0};
    for (int i = 0; i < STREAMS; i++)
        reader.offsets[i] = take_number(c);
    if (c->malformed)
        return EPROTO;
    if ((reader.wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return errno;

    pthread_mutex_lock(&process_lock);
    struct process *p = find_process(pid);
    if (p) {
        p->references++;
        add_reader(p, &reader);
    }
    pthread_mutex_unlock(&process_lock);
    int error = ESRCH;
    if (p) {
        error = stream_output(c, p, &reader);
        pthread_mutex_lock(&process_lock);
        release_process(p);
        pthread_mutex_unlock(&process_lock);
    }
    close(reader.wake);
    return error;
}
