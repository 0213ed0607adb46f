"""Length-prefixed frames over the ledger's Unix socket."""

import contextlib
import os
import socket
import struct
import tempfile
from collections.abc import Iterator

from ..directory import Directory

LENGTH = struct.Struct("<I")
MAX_ADDRESS = 100  # sun_path holds 108 bytes on Linux and 104 on macOS
DESCRIPTORS = "/proc/self/fd"


@contextlib.contextmanager
def address(directory: Directory) -> Iterator[str]:
    """A name for the socket that is short enough to bind or connect. The socket itself never moves."""
    name = directory.socket.name
    if len(os.fsencode(directory.socket)) <= MAX_ADDRESS:
        yield str(directory.socket)
    elif os.path.isdir(DESCRIPTORS):
        descriptor = os.open(directory.path, os.O_RDONLY)
        try:
            yield f"{DESCRIPTORS}/{descriptor}/{name}"
        finally:
            os.close(descriptor)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as private:
            os.symlink(directory.path, f"{private}/d")
            yield f"{private}/d/{name}"


def connect(directory: Directory) -> socket.socket | None:
    """A connection to the writer, or None if none listens. Never blocks."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with address(directory) as name:
            connection.connect(name)
    except OSError as error:
        connection.close()
        if isinstance(error, (FileNotFoundError, ConnectionRefusedError)):
            return None
        raise
    return connection


def is_listening(directory: Directory) -> bool:
    try:
        connection = connect(directory)
    except BlockingIOError:
        return True  # its queue is full
    if connection:
        connection.close()
    return connection is not None


def framed(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def take_frame(buffer: bytearray) -> bytes | None:
    """Remove the first frame from the buffer, if it is all there."""
    if len(buffer) < LENGTH.size:
        return None
    end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
    if len(buffer) < end:
        return None
    data = bytes(buffer[LENGTH.size : end])
    del buffer[:end]
    return data


def receive(connection: socket.socket, buffer: bytearray) -> bytes:
    while not buffer or (data := take_frame(buffer)) is None:
        chunk = connection.recv(1 << 16)
        if not chunk:
            raise ConnectionResetError("the ledger process closed the connection")
        buffer += chunk
    return data
