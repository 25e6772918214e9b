"""Opens the store that the settings name, and claims the data folder for this server."""

import fcntl
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import MB, Settings
from torchkiln.service.core.trees import remove_tree
from torchkiln.service.store.database import open_database
from torchkiln.service.store.files import Files, FileStore, digest_of
from torchkiln.service.store.maintenance import maintained
from torchkiln.service.store.membership import ServerIdentity
from torchkiln.service.store.remote import open_files
from torchkiln.service.store.store import JobStore


@contextmanager
def open_store(settings: Settings) -> Iterator[JobStore]:
    with ExitStack() as cleanup:
        server = ServerIdentity(settings.workers, settings.lease_s, _claim_folder(settings, cleanup))
        engine = open_database(settings.database)
        cleanup.callback(engine.dispose)
        files = cleanup.enter_context(closing(files_for(settings, server.id, settings.work / "mirror")))
        store = JobStore(engine, files, lambda total: _check_stored(total, settings), server)
        cleanup.enter_context(maintained(store))
        _copy_to_url(settings.data / "files", store)
        yield store


def private_paths(settings: Settings, store: JobStore) -> list[Path]:
    """What no worker on this machine may read, even if it lies among Python's packages."""
    private = [settings.data, settings.cache]
    if isinstance(store.files, FileStore):
        private.append(store.files.root)
    if store.engine.name == "sqlite" and store.engine.url.database:
        private += [Path(store.engine.url.database + part).resolve() for part in ("", "-wal", "-shm")]
    return private


def _claim_folder(settings: Settings, cleanup: ExitStack) -> str:
    """Locks the data folder and returns its id, which the lock file keeps across restarts."""
    try:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = cleanup.enter_context((settings.data / "torchkiln.lock").open("a+b", buffering=0))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if settings.work.exists():
            remove_tree(settings.work)
        settings.work.mkdir()
    except OSError as error:
        reason = "another server is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise TorchKilnError(
            f"The data folder {settings.data} cannot be used: {reason}.",
            code=Code.DATA_FOLDER,
            hint="Choose another with --data.",
        ) from None
    lock.seek(0)
    if not re.fullmatch(rb"[0-9a-f]{16}", folder_id := lock.read(32)):
        folder_id = uuid.uuid4().hex[16:].encode()
        with suppress(OSError):  # on a full disk
            lock.truncate(0)
            lock.write(folder_id)
    return folder_id.decode()


def files_for(settings: Settings, server_id: str, mirror: Path) -> Files:
    if settings.files_url is None:
        return FileStore(settings.data / "files")
    return open_files(settings.files_url.get_secret_value(), server_id, mirror, settings.max_mirror_mb * MB)


def _copy_to_url(folder: Path, store: JobStore) -> None:
    """Copies the data folder's files to a newly set URL. The originals stay, marked as copied."""
    copied = folder / "copied"
    if isinstance(store.files, FileStore) and folder.exists() and store.files.root.samefile(folder):
        copied.unlink(missing_ok=True)
    elif folder.is_dir() and not copied.exists():
        structlog.get_logger().info("copying the data folder's files to TORCHKILN_FILES_URL")
        for path in folder.glob("??/*"):
            if store.has_file(path.name) and digest_of(path) == path.name:
                store.files.copy_in(path, path.name)
        copied.touch()


def _check_stored(total: int, settings: Settings) -> None:
    if total > settings.max_stored_mb * MB:
        finding = f"The store is full, as this would bring it to {total / MB:,.2f} MB"
        raise settings.exceeded("max_stored_mb", finding, code=Code.STORE_FULL)
