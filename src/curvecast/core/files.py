"""Atomic file writes, users' output files, and the layout of the data directory."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO
from uuid import UUID, uuid4

from curvecast.core.errors import InvalidInput


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `output_path` if the block succeeds."""
    temporary_path = output_path.with_name(f".{uuid4().hex}.part")
    try:
        yield temporary_path
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_paths(output_paths: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise `InvalidInput` unless `output_paths` are writable, distinct, and not among `inputs`.

    Links are followed. An input that is not a `Path`, such as a data frame, is ignored.
    """
    input_paths = (path for path in inputs if isinstance(path, Path))
    roles = {_identify_file(path): f"the input {path}" for path in input_paths}
    for path in output_paths:
        if (identity := _identify_file(path)) in roles:
            raise InvalidInput(
                f"The output {path} is the same file as {roles[identity]}. Choose another path."
            )
        roles[identity] = f"the output {path}"
        try:
            _probe_output_path(path)
        except OSError as error:
            raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def open_output_file(output_path: Path, *inputs: object) -> Iterator[BinaryIO]:
    """Yield a file that writes to a user's `output_path`, which must not be one of `inputs`.

    A stream is written through. A regular file is replaced only if the block succeeds.
    """
    if not is_stream(output_path):
        with write_output_file(output_path, *inputs) as path, path.open("wb") as file:
            yield file
        return
    check_output_paths([output_path], inputs)
    # Reopening /dev/stdout would truncate the file that the shell has redirected it to.
    descriptor = find_file_descriptor(output_path)
    with (
        output_path.open("wb")
        if descriptor is None
        else os.fdopen(os.dup(descriptor), "wb") as file
    ):
        yield file


@contextmanager
def write_output_file(output_path: Path, *inputs: object) -> Iterator[Path]:
    """Like `open_output_file`, but yield a temporary path, at which the block creates a file."""
    if is_stream(output_path):
        with open_output_file(output_path, *inputs) as stream, TemporaryDirectory() as directory:
            yield (path := Path(directory, "output"))
            with path.open("rb") as file:
                shutil.copyfileobj(file, stream)
        return
    check_output_paths([output_path], inputs)
    output_path = output_path.resolve()
    # The directory's mode, 0700, hides the new content until it has its final permissions.
    with TemporaryDirectory(".part", ".", output_path.parent) as directory:
        yield (path := Path(directory, output_path.name))
        if output_path.exists():
            _copy_permissions(output_path, path)
        shutil.move(path, output_path)  # It copies if renaming fails, as onto a bind mount.


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a file descriptor, which cannot be replaced."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or find_file_descriptor(path) is not None


def find_file_descriptor(path: Path) -> int | None:
    """Return the open file descriptor that `path` names, such as 1 for /dev/stdout, or None."""
    while path.exists():
        if path.parent.resolve() == Path("/dev/fd").resolve() and path.name.isdigit():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _identify_file(path: Path) -> object:
    """Return a value that is equal for all names of one file, which need not exist."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path.resolve()


def _probe_output_path(path: Path) -> None:
    """Raise the `OSError` that writing `path` would, without changing it."""
    if is_stream(path):
        return  # Closing a named pipe would end its reader's input.
    with suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))
    TemporaryDirectory(".part", ".", path.resolve().parent).cleanup()


def _copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the mode, ACL, group and, if this user may, the owner of `source`."""
    status = source.stat()
    shutil.copystat(source, target)
    target.touch()  # The times were copied too.
    if target.stat().st_gid != status.st_gid:
        try:
            os.chown(target, -1, status.st_gid)
        except OSError:  # The permissions of that group must not pass to another.
            target.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
    if target.stat().st_uid != status.st_uid:
        with suppress(OSError):
            os.chown(target, status.st_uid, -1)


@dataclass(frozen=True)
class DataDirectories:
    """The subdirectories of `root`. Each is created on first access."""

    root: Path

    @property
    def datasets(self) -> Path:
        return make_private_directory(self.root / "datasets")

    @property
    def models(self) -> Path:
        return make_private_directory(self.root / "models")

    @property
    def scratch(self) -> Path:
        """On the shared volume, since ranks on other hosts read their rows from it."""
        return make_private_directory(self.root / "scratch")

    @property
    def checkpoints(self) -> Path:
        return make_private_directory(self.root / "checkpoints")

    def get_checkpoint_directory(self, job_id: UUID) -> Path:
        """Return the directory whose files persist between attempts of the job `job_id`."""
        return make_private_directory(self.checkpoints / job_id.hex)


def make_private_directory(path: Path) -> Path:
    """Create `path` with mode 0700 if it is missing, and return it as an absolute path."""
    path = path.expanduser().absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path
