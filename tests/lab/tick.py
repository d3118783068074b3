"""Has the real-time clock interrupt the lab each second, which keeps the lab from hanging.

When a nested guest starts or stops running, QEMU changes the CPU's pending-interrupt flags without a lock
(`interrupt_request` in svm_helper.c), and can clear one that another thread has just set. If that was for
the one-shot timer, an idle lab sleeps for ever. Any later interrupt sets the flag again.
"""

import fcntl
import os
import signal

RTC_UIE_ON = 0x7003

if __name__ == "__main__":
    fcntl.ioctl(os.open("/dev/rtc0", os.O_RDONLY), RTC_UIE_ON)
    signal.pause()
