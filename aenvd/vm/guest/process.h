/* Processes belong to the agent, not to a connection, so they outlive pauses and forks. */
#pragma once
#include "agent.h"

#include <pthread.h>

#define RING_SIZE (256u << 10)
#define STREAMS 2 /* stdout (or the terminal) and stderr */

/* The last RING_SIZE bytes of a stream, addressed by their offset in the whole stream. */
struct output {
    int fd; /* -1 once it has ended */
    uint8_t *ring;
    uint64_t end;
    uint64_t delivered; /* the furthest offset that any reader has been given */
};

/* An attached connection. Output that it has yet to read is never overwritten. */
struct reader {
    struct reader *next;
    int wake;
    uint64_t offsets[STREAMS];
};

struct process {
    struct process *next;
    int references;
    pid_t pid;
    struct buffer label; /* the host's description, opaque here */
    bool terminal;
    bool alone; /* when it exits, every other process is killed */
    int input; /* -1 once closed */
    int wake;  /* rouses the pump */
    struct output outputs[STREAMS];
    struct reader *readers;
    int64_t deadline_ms; /* 0: none */
    bool exited;
    int status;
    bool finished;      /* exited, and all its output is in the rings */
    int64_t fetched_ms; /* when a reader was first given the status; 0: not yet */
};

/* Guards the process list and every field above. */
extern pthread_mutex_t process_lock;

void add_process(struct process *process);
struct process *find_process(pid_t pid);
void release_process(struct process *process);
void close_and_clear(int *fd);

void *pump_output(void *process);
void add_reader(struct process *process, struct reader *reader);
int stream_output(struct connection *c, struct process *process, struct reader *reader);
