/* The C library of the block workers: stacks of layers, and their export through ublk and FUSE.
 *
 * Python (aenvd/snap/block/stack.py) opens and closes the layers' files, and makes every decision. Functions
 * that return an int return a negative errno on failure. docs/formats.md describes the layers and the log. */
#pragma once
#define _GNU_SOURCE

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#define SECTOR 512u
#define HEADER_SIZE 4096u
/* A map divides its device into spans of this many bytes, and no extent crosses into the next span. So every
 * extent is short enough for one index entry, and an insertion moves only the extents of its span. */
#define SPAN (4u << 20)
#define ZEROS 0 /* the `position` of an extent that reads as zeros, and so has no data in its file */

/* The file of one layer. `NativeSource` in engine.py has the same layout. */
struct source {
    int64_t handle; /* identifies the file in calls back to Python */
    int32_t fd;     /* -1 for a remote or wrapped file, which only Python can read */
    int32_t may_stall;
};

/* `length` bytes at offset `start` of the device, whose content is at `position` in a layer's file. */
struct extent {
    uint64_t start, position;
    uint32_t length, source; /* `source` numbers layers from 1; 0 means that no layer has the range */
};

struct span {
    struct extent *extents;
    uint32_t count, capacity;
};

/* An ordered map of a device's extents, with one sorted array for each SPAN bytes. */
struct map {
    struct span *spans;
    size_t span_count, extent_count;
};

/* A part of a writable layer's file that a discard has freed, and that a later write can reuse. */
struct free_range {
    uint64_t position, length;
};

struct writable {
    struct map map;
    int fd, log;
    char *log_path;
    uint64_t end, records;
    struct free_range *free;
    size_t free_count, free_capacity;
};

struct stack;

/* extents.c */
void *or_abort(void *allocated);
void map_init(struct map *map, uint64_t size);
void map_free(struct map *map);
void map_put(struct map *map, uint64_t start, uint64_t length, uint32_t source, uint64_t position);
struct extent map_first(const struct map *map, uint64_t start, uint64_t length);
#define FOR_EACH_EXTENT(extent, map)                                                        \
    for (struct span *span = (map)->spans; span < (map)->spans + (map)->span_count; span++) \
        for (struct extent *extent = span->extents;                                         \
             span->count && extent < span->extents + span->count; extent++)

/* writable.c */
int writable_open(struct writable *layer, int fd, const char *log_path, uint64_t size);
int writable_replay(struct writable *layer, uint64_t size);
int writable_write(struct writable *layer, uint64_t offset, const uint8_t *data, uint64_t length);
int writable_discard(struct writable *layer, uint64_t offset, uint64_t length);
int writable_seal(struct writable *layer, const uint8_t *trailer);
void writable_close(struct writable *layer);

/* stack.c */
void stack_hold(struct stack *stack);
void stack_release(struct stack *stack);
uint64_t stack_size(const struct stack *stack);
bool stack_is_writable(const struct stack *stack);
int stack_read(struct stack *stack, uint64_t offset, uint8_t *buffer, uint64_t length);
int stack_read_cached(struct stack *stack, uint64_t offset, uint8_t *buffer, uint64_t length);
int stack_splice(struct stack *stack, uint64_t offset, int pipe, uint64_t length);
int stack_write(struct stack *stack, uint64_t offset, const uint8_t *data, uint64_t length);
int stack_write_if_room(struct stack *stack, uint64_t offset, const uint8_t *data, uint64_t length);
int stack_discard(struct stack *stack, uint64_t offset, uint64_t length);
