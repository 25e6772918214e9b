"""The system calls that a worker may make. Any other fails, so one that a new kernel adds is closed too."""

import errno
import fcntl
import os
import termios

import pyseccomp as seccomp

# Landlock decides which paths these may name.
_FILES = """
    access close close_range copy_file_range dup dup2 dup3 faccessat faccessat2 fadvise64 fdatasync flock
    fstat fstatfs fsync ftruncate getcwd getdents64 lseek lstat mkdir mkdirat newfstatat pipe pipe2 pread64
    preadv pwrite64 pwritev read readlink readlinkat readv rename renameat renameat2 rmdir sendfile stat
    statfs statx unlink unlinkat write writev
"""
_MEMORY = "brk get_mempolicy madvise membarrier mincore mmap mprotect mremap msync munmap"
_THREADS = """
    arch_prctl exit exit_group futex getcpu rseq sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getparam sched_getscheduler sched_yield set_robust_list set_tid_address
"""
_OWN_SIGNALS = """
    alarm getitimer pause restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend setitimer
    sigaltstack
"""
_WAITING = "clock_nanosleep nanosleep poll ppoll pselect6 select"
_FACTS = """
    clock_getres clock_gettime getegid geteuid getgid getpid getppid getrandom getrlimit getrusage gettid
    gettimeofday getuid sysinfo time times uname
"""

_CLONE_THREAD = 0x10000
_OPEN_MODE = os.O_ACCMODE | os.O_TRUNC


def restrict_syscalls() -> None:
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: seccomp.Arg) -> None:
        rules.add_rule(seccomp.ALLOW, name, *conditions)

    for name in " ".join((_FILES, _MEMORY, _THREADS, _OWN_SIGNALS, _WAITING, _FACTS)).split():
        allow(name)
    # Before Linux 6.2, Landlock let O_RDONLY | O_TRUNC empty any file that could be read.
    for mode in (os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC):
        allow("open", seccomp.Arg(1, seccomp.MASKED_EQ, _OPEN_MODE, mode))
        allow("openat", seccomp.Arg(2, seccomp.MASKED_EQ, _OPEN_MODE, mode))
    # Threads but no processes. A filter cannot read the flags of clone3; ENOSYS turns glibc to clone.
    allow("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    for name in ("kill", "tgkill"):
        allow(name, seccomp.Arg(0, seccomp.EQ, os.getpid()))
    allow("prlimit64", seccomp.Arg(0, seccomp.EQ, 0), seccomp.Arg(2, seccomp.EQ, 0))  # reading its own
    # Not F_SETOWN or FIOSETOWN, which would have the kernel signal another process.
    for command in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):
        allow("fcntl", seccomp.Arg(1, seccomp.EQ, command))
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX):
        allow("ioctl", seccomp.Arg(1, seccomp.EQ, request))
    rules.load()
