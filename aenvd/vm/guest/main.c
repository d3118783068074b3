#include "agent.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Arguments, from the kernel command line: address, gateway, link address, link port, and `init` if
 * the image's own is to be PID 1. */
int main(int argc, char **argv)
{
    errno = EINVAL;
    if (getpid() != 1 || argc < 5)
        die("the agent runs as a guest's init");

    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    umask(022);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 1 << 16, .rlim_max = 1 << 20});

    load_modules();
    bool for_init = argc > 5;
    switch_root(for_init);
    int listener = start_network(argv[1], argv[2], argv[3], atoi(argv[4]));
    if (for_init)
        hand_over_to_init();
    if ((errno = start_thread(reap_children, NULL)))
        die("start the reaper");
    serve(listener);
}
