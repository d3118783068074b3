/* Preloaded into Chromium, so that it cannot watch the host's interfaces. When one changes, as when any test's
 * daemon makes a network slot, Chromium fails the connections that it is opening with ERR_NETWORK_CHANGED. */
#include <errno.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_ROUTE) {
        errno = EAFNOSUPPORT;
        return -1;
    }
    return syscall(SYS_socket, domain, type, protocol);
}
