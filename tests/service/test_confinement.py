"""Each probe reaches for something that the test set up. It must get there from a plain process, and fail
with the kernel's refusal in a worker."""

import re
import secrets
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.service import probes
from tests.service.server import Server, eventually, refusal
from torchkiln.service.worker.confine import library_paths

GUARDS = {
    "read a file": "open(FILE).read()",
    "list a folder": "os.listdir(FOLDER)",
    "read the database": "open(DATA + '/torchkiln.db', 'rb').read(1)",
    "list the store": "os.listdir(DATA + '/files')",
    "list the jobs": "os.listdir(DATA + '/torchkiln-work')",
    "read the server's environment": "open(f'/proc/{SERVER}/environ').read()",
    "reach a file through the server's root": "open(f'/proc/{SERVER}/root{FILE}').read()",
    "write a file": "open(FILE, 'a').write('!')",
    "make a file": "open(FOLDER + '/new', 'w')",
    "empty a file": "os.truncate(FILE, 0)",
    "remove a file": "os.unlink(FILE)",
    "take a file": "os.rename(FILE, 'taken')",
    "link to a file": "os.link(FILE, 'linked')",
    "make a symbolic link": "os.symlink(FILE, 'linked')",
    "change a file's mode": "os.chmod(FILE, 0o600)",
    "change a file's time": "os.utime(FILE)",
    "connect by TCP": "socket.create_connection(('127.0.0.1', PORT))",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'!', ('127.0.0.1', UDP_PORT))",
    "connect to a Unix socket": "socket.socket(socket.AF_UNIX).connect(UNIX)",
    "start a program": "os.execv(sys.executable, [sys.executable, '-c', 'print(\"reached\")'])",
    "fork": "os.fork() or os._exit(0)",
    "signal a process": "os.kill(BYSTANDER, signal.SIGCONT)",
    "hold a process": "os.pidfd_open(BYSTANDER)",
    "have the kernel signal a process": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, BYSTANDER)",
    "open a process's memory": "open(f'/proc/{os.getpid() if PLAIN else BYSTANDER}/mem', 'rb')",
    "limit a process": "resource.prlimit(BYSTANDER, resource.RLIMIT_CORE, (0, 0))",
    "outlive its parent": "checked(libc.prctl(1, 0, 0, 0, 0))",
    "ask to be traced": "checked(libc.ptrace(0, 0, 0, 0))",
}

PROBE = """
import ctypes, fcntl, os, resource, signal, socket, sys
globals().update({names!r})
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")
try:
    {attempt}
except PermissionError:
    raise RuntimeError("the kernel refused")
print("reached")
"""

OLD_KERNEL = """
import errno, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
rules.load()
"""


@pytest.fixture
def targets(server, tmp_path):
    (tmp_path / "secret").write_text("secret")
    bystander = subprocess.Popen(["sleep", "600"])
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(f"\0torchkiln-test-{bystander.pid}", family=socket.AF_UNIX) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        yield {
            "FILE": str(tmp_path / "secret"),
            "FOLDER": str(tmp_path),
            "DATA": str(server.data),
            "SERVER": server.process.pid,
            "BYSTANDER": bystander.pid,
            "PORT": tcp.getsockname()[1],
            "UDP_PORT": udp.getsockname()[1],
            "UNIX": unix.getsockname(),
        }
    bystander.kill()
    bystander.wait()


@pytest.mark.parametrize("guard", GUARDS)
def test_a_worker_cannot(guard, server, targets, tmp_path):
    confined = PROBE.format(names=targets | {"PLAIN": False}, attempt=GUARDS[guard])
    assert "the kernel refused" in refusal(server.post(probes.running(confined)), 422)
    assert (tmp_path / "secret").read_text() == "secret"
    if guard != "ask to be traced":  # unconfined, that would make the test runner a debugger
        plain = PROBE.format(names=targets | {"PLAIN": True}, attempt=GUARDS[guard])
        assert subprocess.check_output([sys.executable, "-S", "-c", plain], cwd=tmp_path) == b"reached\n"


def report_from_worker(server, expression):
    code = f"import os; raise RuntimeError(f'<<{{{expression}}}>>')"
    return re.search("<<(.*)>>", refusal(server.post(probes.running(code)), 422))[1]


def test_health_lists_the_protections(server):
    expected = {"seccomp": True, "landlock": True, "resource_limits": True, "missing": []}
    assert server.client.get("/healthz").json()["confinement"] == expected


def test_a_worker_inherits_no_setting_and_no_descriptor(server):
    assert report_from_worker(server, '[name for name in os.environ if "KILN" in name]') == "[]"
    sockets = '[n for n in range(256) if os.path.exists("/proc/self/fd/%d" % n) and ":[" in os.readlink("/proc/self/fd/%d" % n)]'  # noqa: E501
    assert report_from_worker(server, sockets) == "[3]"


def test_a_worker_keeps_no_capability_but_reading(server):
    held = report_from_worker(server, 'open("/proc/self/status").read().split("CapPrm:")[1].split()[0]')
    assert int(held, 16) in (0, 4)


def test_a_worker_cannot_use_up_the_machines_threads(server):
    code = """
        import os, threading, time
        threading.stack_size(2**16)
        for _ in range(100 + 8 * os.cpu_count()):
            threading.Thread(target=time.sleep, args=[600]).start()
        time.sleep(600)
    """
    refusal(server.post(probes.running(code)), 422, "thread_limit")


def test_a_worker_may_use_its_scratch_folder_but_not_change_its_upload(server):
    assert report_from_worker(server, 'open("note", "w").write("four")') == "4"
    assert "Permission denied" in refusal(server.post(probes.running("open('../given/model', 'ab')")), 422)


def test_the_parent_has_one_thread_and_the_server_no_torch(server):
    report_from_worker(server, "1")
    (parent,) = psutil.Process(server.process.pid).children()
    assert parent.num_threads() == 1
    assert "rw-s" not in {part.perms for part in parent.memory_maps(grouped=False)}  # workers would share it
    assert not any("libtorch" in part.path for part in psutil.Process(server.process.pid).memory_maps())


@pytest.mark.parametrize(
    ("said", "finding"),
    [
        (b"not json\n", "no message of ours"),
        (
            b'{"type": "failed", "error": "", "code": "x", "stage": "x", "hint": "", "status": 500}\n',
            "of ours",
        ),
        (b'{"type": "confined", "inputs_are_data": true}\n', "out of order"),
        (b'{"type": "stage", "stage": "x"}\n' * 600, "too long"),
        (b"x" * 2**21, "too long"),
        (b'{"type": "done"}\n', "lacks result"),
    ],
    ids=["text", "status", "order", "many", "long", "empty-handed"],
)
def test_a_forged_message_is_refused(server, said, finding):
    code = f"import time; open(3, 'wb', buffering=0, closefd=False).write({said!r}); time.sleep(600)"
    assert finding in refusal(server.post(probes.running(code)), 422, "invalid_worker_reply")


@pytest.mark.parametrize(("size", "finding"), [(2, "breaks the schema"), (2**28, "over 128 MB")])
def test_a_forged_result_is_refused(server, size, finding):
    code = f"""
        import os, time
        for role in ("result", "outputs.compiled", "outputs.eager"):
            open("made/" + role, "w").truncate({size})
        os.write(3, b'{{"type": "done"}}\\n')
        time.sleep(600)
    """
    assert finding in refusal(server.post(probes.running(code)), 422, "invalid_worker_reply")


def test_a_folder_nested_past_any_path_is_cleared_away(server):
    code = """
        import os
        for depth in range(40):
            os.mkdir("next"), os.rename("cache", "next/" + "x" * 200), os.rename("next", "cache")
        raise RuntimeError("built")
    """
    assert "built" in refusal(server.post(probes.running(code)), 422)
    eventually(lambda: not list((server.data / "torchkiln-work").glob("*/scratch")), timeout=5)


def test_one_upload_never_sees_what_another_left_in_the_cache(server):
    def poisoner(mark):
        code = f"""
            import os
            assert os.listdir("cache") == [] or {mark!r} in os.listdir("cache"), "another upload's cache"
            open("cache/" + {mark!r}, "w").close()
        """
        return probes.working_after(textwrap.dedent(code))

    first, second = poisoner("first"), poisoner("second")
    runs = [server.post(model, probes.INPUTS).raise_for_status().json() for model in (first, second, first)]
    assert [run["timing"]["cached"] for run in runs] == [False, False, True]


def test_private_folders_are_cut_out_of_the_import_path(tmp_path, monkeypatch):
    for name in ("package", "deep/data", "deep/other", ".env"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    allowed = {path for path in library_paths([tmp_path / "deep/data"]) if path.is_relative_to(tmp_path)}
    assert allowed == {tmp_path / "package", tmp_path / "deep/other"}


@pytest.mark.slow
def test_without_landlock_the_service_says_so_and_stays_on_loopback(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLD_KERNEL)
    env = {"PYTHONPATH": tmp_path, "TORCHKILN_API_KEY": secrets.token_hex()}
    with pytest.raises(AssertionError, match=r"(?s)Refusing to listen.*landlock.*--allow-unconfined"):
        Server(tmp_path / "data", env, ["--host", "0.0.0.0"]).__enter__()
    for flags in ([], ["--host", "0.0.0.0", "--allow-unconfined"]):
        with Server(tmp_path / "data", env, flags) as server:
            confinement = server.client.get("/healthz").json()["confinement"]
            assert (confinement["landlock"], confinement["seccomp"]) == (False, True)
            assert "not fully confined" in server.stdout.read_text()
