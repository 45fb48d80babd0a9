"""A receiver that records its calls, and a listener with its connectors for each transport."""

import os
from collections import Counter

from tunery.storage.location import Storage
from tunery.transport.connection import MemoryConnector
from tunery.transport.mailbox import MailboxConnector, MailboxListener
from tunery.transport.tcp import TcpConnector, TcpListener

from support.project import wait_until
from support.proxy import Proxy

TOKEN = "a-token-that-only-the-tests-have"


class RecordingReceiver:
    """Records each connection's frames and why it was lost. With `echoes`, it sends frames back."""

    def __init__(self, echoes=False):
        self.frames, self.causes = {}, {}
        self._echoes = echoes

    def on_frame(self, connection, frame):
        assert connection not in self.causes
        self.frames.setdefault(connection, []).append(frame)
        if self._echoes:
            connection.send(frame)

    def on_lost(self, connection, cause):
        assert connection not in self.causes
        self.causes[connection] = cause

    def wait_for(self, connection, count):
        """Wait until `count` frames have arrived on a connection, and return all its frames."""
        wait_until(lambda: len(self.frames.get(connection, ())) >= count)
        return self.frames[connection]

    def cause(self, connection):
        """Wait until a connection is lost, and return the cause."""
        return wait_until(lambda: self.causes.get(connection))

    def connection_that_sent(self, frame):
        """Wait for the connection whose first frame is `frame`, and return it."""
        return wait_until(
            lambda: [
                connection
                for connection, frames in list(self.frames.items())
                if frames[:1] == [frame]
            ]
        )[0]


class CountingStorage(Storage):
    """A `Storage` that counts its calls by kind, and its failures."""

    def __init__(self, url, calls):
        super().__init__(url)
        self._calls = calls

    def _with_retries(self, action, path, work):
        self._calls[action] += 1
        try:
            return super()._with_retries(action, path, work)
        except OSError:
            self._calls["failed"] += 1
            raise


class Transport:
    """Both ends of one transport. A subclass provides `connector` and any listener."""

    def __init__(self):
        self.controller, self.host = RecordingReceiver(), RecordingReceiver()
        self.listener, self.connectors = None, []

    def connect(self):
        """Connect, and return the host's end and the controller's, which has received one frame."""
        self.connectors.append(self.connector())
        connection = self.connectors[-1].connect(self.host)
        connection.send(name := os.urandom(8))
        return connection, self.controller.connection_that_sent(name)

    def close(self):
        for each in (*self.connectors, self.listener):
            if each:
                each.close()


class Memory(Transport):
    def __init__(self, folder, patience):
        super().__init__()

    def connector(self):
        return MemoryConnector(self.controller)


class Tcp(Transport):
    def __init__(self, folder, patience):
        super().__init__()
        self.listener = TcpListener("127.0.0.1", 0, TOKEN, self.controller, patience=patience)
        self.proxy = Proxy(self.listener.port)
        self.cut, self.restore = self.proxy.cut, self.proxy.restore

    def connector(self):
        return TcpConnector("127.0.0.1", self.proxy.port, TOKEN)

    def direct_connector(self):
        """Return a connector that bypasses the proxy, so that `cut` doesn't affect it."""
        return TcpConnector("127.0.0.1", self.listener.port, TOKEN)

    def wait_for_disruption(self):
        wait_until(lambda: self.proxy.dropped)
        self.proxy.dropped = 0

    def close(self):
        super().close()
        self.proxy.close()


class Mailbox(Transport):
    """Hosts reach the folder through a symlink. `cut` points it at itself, so every call fails."""

    def __init__(self, folder, patience):
        super().__init__()
        self.folder, self._link = folder / "mailbox", folder / "mount"
        self._calls = Counter()
        self.listener = MailboxListener(
            Storage(self.folder), self.controller, "tag", patience=patience
        )
        self.restore()

    def connector(self):
        return MailboxConnector(CountingStorage(self._link, self._calls), "tag")

    def direct_connector(self):
        return MailboxConnector(Storage(self.folder), "tag")

    def wait_for_disruption(self):
        wait_until(lambda: self._calls["failed"] > 2)
        self._calls.clear()

    def cut(self):
        self._point_at(self._link)

    def restore(self):
        self._point_at(self.folder)

    def _point_at(self, target):
        self._link.with_name("next").symlink_to(target)
        self._link.with_name("next").replace(self._link)
