/* From the initrd to the image's root filesystem. */
#include "agent.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#define HOSTNAME "sandbox"

int identity_directory = -1, root_directory = -1;

static int mount_at(const char *source, const char *target, const char *type, unsigned long flags,
                    const char *options)
{
    make_parents(target, 0, 0);
    mkdir(target, 0755);
    return mount(source, target, type, flags, options);
}

static void must_mount(const char *type, const char *target, unsigned long flags, const char *options)
{
    if (mount_at(type, target, type, flags, options))
        die(target);
}

/* The initrd numbers its modules so that each sorts after those it needs. */
void load_modules(void)
{
    glob_t found;
    if (glob("/modules/*.ko", 0, NULL, &found))
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        if (fd < 0 || syscall(SYS_finit_module, fd, "", 0))
            die(found.gl_pathv[i]);
        close(fd);
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
}

static void mount_system_filesystems(void)
{
    const unsigned long plain = MS_NOSUID | MS_NODEV;
    must_mount("devtmpfs", "/dev", MS_NOSUID, "mode=0755");
    must_mount("proc", "/proc", plain | MS_NOEXEC, NULL);
    must_mount("sysfs", "/sys", plain | MS_NOEXEC, NULL);
    must_mount("cgroup2", "/sys/fs/cgroup", plain | MS_NOEXEC, NULL);
    must_mount("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666");
    must_mount("tmpfs", "/dev/shm", plain, "mode=1777");
    must_mount("mqueue", "/dev/mqueue", plain | MS_NOEXEC, NULL);
    /* A filesystem of its own, so that a full or frozen root cannot hold up a hello. */
    must_mount("tmpfs", "/run/aenv", plain | MS_NOEXEC, "mode=0755,size=16m");

    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"},
        {"/proc/self/fd/0", "/dev/stdin"},
        {"/proc/self/fd/1", "/dev/stdout"},
        {"/proc/self/fd/2", "/dev/stderr"},
    };
    for (size_t i = 0; i < sizeof links / sizeof *links; i++)
        if (symlink(links[i][0], links[i][1]))
            die(links[i][1]);
}

static void mount_kernel_modules(void)
{
    struct utsname system;
    char target[128];
    uname(&system);
    snprintf(target, sizeof target, "/lib/modules/%s", system.release);
    if (mount_at("/dev/vdb", target, "ext4", MS_RDONLY, NULL))
        perror("agent: mount the kernel modules");
}

void switch_root(void)
{
    must_mount("devtmpfs", "/dev", 0, NULL);
    if (mount_at("/dev/vda", "/root", "ext4", MS_NOATIME, "discard"))
        die("mount the root drive");
    if (chdir("/root") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
        die("switch to the root drive");
    mount_system_filesystems();
    mount_kernel_modules();
    identity_directory = open("/run/aenv", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    root_directory = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (sethostname(HOSTNAME, strlen(HOSTNAME)))
        die("set the host name");
    write_text("/proc/sys/fs/inotify/max_user_instances", "1024");
    write_text("/proc/sys/fs/inotify/max_user_watches", "524288");
    write_text("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
}
