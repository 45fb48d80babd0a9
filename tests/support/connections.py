"""A receiver that keeps what it is told, and a door with its dialers for each transport."""

import os
from collections import Counter

from tunery.storage.location import Storage
from tunery.transport.connection import MemoryConnector
from tunery.transport.mailbox import MailboxConnector, MailboxListener
from tunery.transport.tcp import TcpConnector, TcpListener

from support.project import wait_until
from support.proxy import Proxy

TOKEN = "a-token-that-only-the-tests-have"


class Ear:
    def __init__(self, echoes=False):
        self.frames, self.causes = {}, {}
        self._echoes = echoes

    def on_frame(self, line, frame):
        assert line not in self.causes
        self.frames.setdefault(line, []).append(frame)
        if self._echoes:
            line.send(frame)

    def on_lost(self, line, cause):
        assert line not in self.causes
        self.causes[line] = cause

    def wait_for(self, line, count):
        wait_until(lambda: len(self.frames.get(line, ())) >= count)
        return self.frames[line]

    def cause(self, line):
        return wait_until(lambda: self.causes.get(line))

    def line_that_said(self, frame):
        """The one whose first frame this was."""
        return wait_until(
            lambda: [line for line, frames in list(self.frames.items()) if frames[:1] == [frame]]
        )[0]


class Watched(Storage):
    """Counts its calls by kind, and those that fail."""

    def __init__(self, url, calls):
        super().__init__(url)
        self._calls = calls

    def _try(self, done, path, work):
        self._calls[done] += 1
        try:
            return super()._try(done, path, work)
        except OSError:
            self._calls["failed"] += 1
            raise


class Transport:
    def __init__(self):
        self.controller, self.host = Ear(), Ear()
        self.listener, self.dialers = None, []

    def connect(self):
        """The host's end and the controller's, which has heard one frame."""
        self.dialers.append(self.connector())
        line = self.dialers[-1].connect(self.host)
        line.send(name := os.urandom(8))
        return line, self.controller.line_that_said(name)

    def close(self):
        for each in (*self.dialers, self.listener):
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
        """One that no cut affects."""
        return TcpConnector("127.0.0.1", self.listener.port, TOKEN)

    def wait_for_harm(self):
        wait_until(lambda: self.proxy.dropped)
        self.proxy.dropped = 0

    def close(self):
        super().close()
        self.proxy.close()


class Mailbox(Transport):
    """Hosts reach the folder through a link. One that leads to itself makes every call fail."""

    def __init__(self, folder, patience):
        super().__init__()
        self.folder, self._link = folder / "mailbox", folder / "mount"
        self._calls = Counter()
        self.listener = MailboxListener(
            Storage(self.folder), self.controller, "tag", patience=patience
        )
        self.restore()

    def connector(self):
        return MailboxConnector(Watched(self._link, self._calls), "tag")

    def direct_connector(self):
        return MailboxConnector(Storage(self.folder), "tag")

    def wait_for_harm(self):
        wait_until(lambda: self._calls["failed"] > 2)
        self._calls.clear()

    def cut(self):
        self._point_at(self._link)

    def restore(self):
        self._point_at(self.folder)

    def _point_at(self, target):
        self._link.with_name("next").symlink_to(target)
        self._link.with_name("next").replace(self._link)
