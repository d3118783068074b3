/* Preloaded into QEMU, so that the memory image which sandboxes share can be mounted read-only.
 *
 * QEMU opens even a privately mapped image for writing, and its balloon punches holes in it, which
 * would corrupt every sibling. Here the image is opened read-only, and punching it does nothing; QEMU
 * goes on to drop its private pages, which is what frees the memory. If a QEMU ever gets past these
 * wrappers, the read-only mount makes it fail rather than corrupt. */
#define _GNU_SOURCE

#include <linux/fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

int open64(const char *path, int flags, mode_t mode)
{
    if (!strcmp(path, "/memory"))
        flags &= ~O_ACCMODE;
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* What _FORTIFY_SOURCE turns a two-argument open into. */
int __open64_2(const char *path, int flags)
{
    return open64(path, flags, 0);
}

int fallocate64(int fd, int mode, off_t offset, off_t length)
{
    if ((syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) == O_RDONLY)
        return 0;
    return syscall(SYS_fallocate, fd, mode, offset, length);
}
