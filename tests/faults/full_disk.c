/* Preloaded into a daemon and its workers. It makes a folder's disk fill up at a chosen write.
 *
 * The file $FULL_DISK_COUNTER holds how many more writes succeed, or -1 for all. Once it is 0, none does.
 * A run of one kind of call on one file counts as one write. */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static struct {
    atomic_long left, refused;
} *counter;
static const char *folder;

__attribute__((constructor)) static void start(void)
{
    int fd = REAL(open64)(getenv("FULL_DISK_COUNTER"), O_RDWR);
    folder = getenv("FULL_DISK_FOLDER");
    counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

static int is_full(const char *call, const char *path)
{
    static __thread char last[PATH_MAX + 16];
    char this[sizeof last];
    if (!counter || counter->left < 0 || strncmp(path, folder, strlen(folder)))
        return 0;
    snprintf(this, sizeof this, "%s %s", call, path);
    if (counter->left > 0 && strcmp(this, last))
        counter->left--;
    strcpy(last, this);
    if (counter->left)
        return 0;
    counter->refused++;
    errno = ENOSPC;
    return 1;
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t position)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (counter && counter->left >= 0 && readlink(link, path, sizeof path - 1) > 0 && is_full("write", path))
        return -1;
    return REAL(pwrite64)(fd, data, size, position);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t position)
{
    return pwrite64(fd, data, size, position);
}

int open64(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return flags & O_CREAT && access(path, F_OK) && is_full("create", path) ? -1 : REAL(open64)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode)
{
    return access(path, F_OK) && is_full("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int link(const char *from, const char *to)
{
    return is_full("link", to) ? -1 : REAL(link)(from, to);
}
