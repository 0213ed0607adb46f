"""The writer's end of the socket: many connections on one thread, none of which can block it."""

import contextlib
import selectors
import socket
import time
from collections.abc import Callable, Iterator

from . import transport
from .directory import Directory
from .record import RECORD_BYTES


class Peer:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.received = bytearray()
        self.unsent = bytearray()


class Peers:
    """`hear` is given each whole frame that arrives."""

    def __init__(self, hear: Callable[[Peer, bytes], None]) -> None:
        self._hear = hear
        self._selector = selectors.DefaultSelector()

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            self._drop(key.data)
        self._selector.close()

    @contextlib.contextmanager
    def listening(self, directory: Directory, is_at_home: Callable[[], bool]) -> Iterator[None]:
        directory.socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with transport.address(directory) as name:
                listener.bind(name)
            directory.socket.chmod(directory.mode(group=0o060))
            listener.listen(1024)
            listener.setblocking(False)
            self._listener = listener
            self._selector.register(listener, selectors.EVENT_READ)
            try:
                yield
            finally:
                self._selector.unregister(listener)
                if is_at_home():
                    directory.socket.unlink(missing_ok=True)

    def attend(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if key.data is None:
                self._accept()
            elif events & selectors.EVENT_WRITE:
                self.send(key.data, b"")
            else:
                self._receive(key.data)

    def _accept(self) -> None:
        """Take all who wait: under load a turn is long, and clients' probes would queue ahead of real requests."""
        while True:
            try:
                connection = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:
                time.sleep(0.001)  # out of descriptors, perhaps: let others close theirs
                return
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ, Peer(connection))

    def _drop(self, peer: Peer) -> None:
        if peer.connection.fileno() != -1:
            self._selector.unregister(peer.connection)
            peer.connection.close()

    def _receive(self, peer: Peer) -> None:
        try:
            chunk = peer.connection.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        peer.received += chunk
        if not chunk or len(peer.received) > RECORD_BYTES:
            self._drop(peer)
            return
        while peer.received and (data := transport.take_frame(peer.received)) is not None:
            self._hear(peer, data)

    def send(self, peer: Peer, data: bytes) -> None:
        was_blocked = bool(peer.unsent)
        peer.unsent += data
        try:
            del peer.unsent[: peer.connection.send(peer.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._drop(peer)
            return
        if was_blocked != bool(peer.unsent):
            events = selectors.EVENT_WRITE if peer.unsent else selectors.EVENT_READ
            self._selector.modify(peer.connection, events, peer)
