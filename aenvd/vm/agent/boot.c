/* The guest's boot: loads modules, and moves from the initrd to the image's root filesystem. */
#include "agent.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#define HOSTNAME "sandbox"
#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)

int identity_directory = -1, root_directory = -1;

/* Grows a mounted ext4 filesystem to fill its drive. It may be smaller, since an image's layers fix the
 * filesystem's size. */
static void grow_filesystem(const char *device, const char *target)
{
    int drive = open(device, O_RDONLY | O_CLOEXEC), root = open(target, O_RDONLY | O_CLOEXEC);
    uint64_t size = 0;
    struct statvfs usage;
    if (!ioctl(drive, BLKGETSIZE64, &size) && !fstatvfs(root, &usage))
        if (ioctl(root, EXT4_IOC_RESIZE_FS, &(uint64_t){size / usage.f_bsize}))
            perror("agent: grow a filesystem");
    close(drive);
    close(root);
}

int mount_at(const char *source, const char *target, const char *type, unsigned long flags,
             const char *options)
{
    make_parents(target, 0, 0);
    mkdir(target, 0755);
    if (mount(source, target, type, flags, options))
        return -1;
    if (strcmp(type, "ext4") || (flags & MS_RDONLY))
        return 0;
    grow_filesystem(source, target);
    /* Stop ext4 from zeroing the new inode tables, which it never reads. Firecracker's drives have no request
     * for that, so each sandbox would store the zeros: a 64th of the growth. The option cannot be given
     * before the resize, which would then write them at once. */
    return mount(NULL, target, NULL, MS_REMOUNT | flags, "noinit_itable");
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
    /* The files that a hello writes get their own filesystem, so that a full or frozen root cannot block the
     * hello. */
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
    char target[128], loader[160];
    uname(&system);
    snprintf(target, sizeof target, "/lib/modules/%s", system.release);
    if (mount_at("/dev/vdb", target, "ext4", MS_RDONLY, NULL))
        perror("agent: mount the kernel modules");
    /* Point the kernel at the modprobe on the modules' drive, since few images have their own. */
    snprintf(loader, sizeof loader, "%s/modprobe", target);
    write_text("/proc/sys/kernel/modprobe", loader);
}

void switch_root(bool for_init)
{
    must_mount("devtmpfs", "/dev", 0, NULL);
    if (mount_at("/dev/vda", "/root", "ext4", MS_NOATIME, "discard"))
        die("mount the root drive");
    if (chdir("/root") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
        die("switch to the root drive");
    if (for_init) /* otherwise the image's init would mount /run itself, and hide /run/aenv */
        must_mount("tmpfs", "/run", MS_NOSUID | MS_NODEV, "mode=0755");
    mount_system_filesystems();
    mount_kernel_modules();
    identity_directory = open("/run/aenv", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    root_directory = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (sethostname(HOSTNAME, strlen(HOSTNAME)))
        die("set the host name");
}

/* Creates a device node that every user may open. With no udev, a module's node would be missing until the
 * module loads, and would then be open to root alone. */
static void provide_device(const char *path, unsigned major, unsigned minor)
{
    make_parents(path, 0, 0);
    mknod(path, S_IFCHR, makedev(major, minor));
    chmod(path, 0666);
}

void apply_container_defaults(void)
{
    provide_device("/dev/fuse", MISC_MAJOR, FUSE_MINOR);
    provide_device("/dev/net/tun", MISC_MAJOR, TUN_MINOR);
    write_text("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    write_text("/proc/sys/fs/inotify/max_user_instances", "1024");
    write_text("/proc/sys/fs/inotify/max_user_watches", "524288");
    write_text("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
}

/* Protects this process from signals and from the OOM killer. The kernel does that for PID 1, but an agent
 * with another PID must do it itself. */
void protect_from_kills(void)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    write_text("/proc/self/oom_score_adj", "-1000");
}

/* Runs the image's init as PID 1. The call returns in a forked child, which continues as the agent. */
void hand_over_to_init(void)
{
    pid_t child = fork();
    if (child < 0)
        die("make way for init");
    if (child == 0) {
        setsid();
        protect_from_kills();
        return;
    }
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    static const char *const places[] = {"/sbin/init", "/init", "/bin/init", "/lib/systemd/systemd"};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++)
        execl(places[i], places[i], NULL);
    die("run the image's init, at /sbin/init or /init");
}
