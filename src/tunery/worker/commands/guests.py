"""The worker's side of a script that makes in-trial calls: its messages are passed through."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from msgspec import msgpack, structs

from tunery.protocol.channel import Channel
from tunery.protocol.local import FROM_WORKER, FromWorker, Invitation
from tunery.protocol.messages import Continue, News, Order, Progress
from tunery.worker.link import Link


class Guests:
    """With `obeys` false, the script is stopped by other means and gets no orders."""

    def __init__(self, link: Link, scratch: Path, obeys: bool) -> None:
        self._link = link
        self._obeys = obeys
        self._address = scratch / f"{os.getpid()}.socket"
        self.invitation = scratch / f"{os.getpid()}.invitation"
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self._address))
        self.door.listen(socket.SOMAXCONN)
        self.channels: list[Channel[FromWorker]] = []
        self.reporter: Channel[FromWorker] | None = None
        start = structs.replace(link.start, until=link.until if obeys else None)
        invitation = Invitation(link.rules, start, str(self._address))
        self.invitation.write_bytes(msgpack.encode(invitation))
        link.relay = self._pass_on

    def admit(self) -> Channel[FromWorker]:
        self.channels.append(Channel(self.door.accept()[0], FROM_WORKER))
        return self.channels[-1]

    def news(self, channel: Channel[FromWorker]) -> Iterator[News]:
        while channel.inbox:
            news = channel.inbox.popleft()
            assert isinstance(news, News)
            if isinstance(news, Progress) and self.reporter is not channel:
                self.reporter = channel
                # Orders may have come before the script was there to hear them.
                self._pass_on(self._link.halt or Continue(self._link.until))
            yield news

    def close(self) -> None:
        self._link.relay = None
        self.door.close()
        for channel in self.channels:
            channel.close()
        self._address.unlink(missing_ok=True)
        self.invitation.unlink(missing_ok=True)

    def _pass_on(self, order: Order) -> None:
        if self.reporter and self._obeys:
            self.reporter.send(order)
