"""The worker's side of a script that makes in-trial calls: its messages are passed through."""

import os
import select
import socket
from collections.abc import Iterator
from pathlib import Path

from msgspec import msgpack, structs

from tunery.model.values import Step
from tunery.protocol.channel import Channel
from tunery.protocol.local import FROM_WORKER, FromWorker, Invitation
from tunery.protocol.messages import Continue, News, Order, Progress
from tunery.worker.link import Link


class Guests:
    """Guests that are in charge get the orders, and save and leave as a function would.

    Where the command takes `{trial.load}` they are not: their reports count as printed lines do.
    """

    def __init__(self, link: Link, scratch: Path, step: Step, are_in_charge: bool) -> None:
        self.are_in_charge = are_in_charge
        self.channels: list[Channel[FromWorker]] = []
        self._link = link
        self._speaker: Channel[FromWorker] | None = None

        self._address = scratch / f"{os.getpid()}.socket"
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self._address))
        self.door.listen(socket.SOMAXCONN)

        start = structs.replace(link.start, step=step, until=link.until)
        if not are_in_charge:
            start = structs.replace(start, until=None, checkpoint=None)
        invitation = Invitation(link.rules, start, str(self._address))
        self.invitation = scratch / f"{os.getpid()}.invitation"
        self.invitation.write_bytes(msgpack.encode(invitation))
        link.relay = self._pass_on

    @property
    def has_caller(self) -> bool:
        return bool(select.select([self.door], [], [], 0)[0])

    @property
    def have_reported(self) -> bool:
        return self._speaker is not None

    def admit(self) -> Channel[FromWorker]:
        self.channels.append(Channel(self.door.accept()[0], FROM_WORKER))
        return self.channels[-1]

    def news(self, channel: Channel[FromWorker]) -> Iterator[News]:
        link = self._link
        while channel.inbox:
            news = channel.inbox.popleft()
            assert isinstance(news, News)
            if isinstance(news, Progress) and self._speaker is not channel:
                self._speaker = channel
                # Orders may have come before the script was there to hear them.
                self._pass_on(link.halt or Continue(link.until, link.save_asked))
            yield news

    def close(self) -> None:
        self._link.relay = None
        self.door.close()
        for channel in self.channels:
            channel.close()
        self._address.unlink(missing_ok=True)
        self.invitation.unlink(missing_ok=True)

    def _pass_on(self, order: Order) -> None:
        if self._speaker and self.are_in_charge:
            self._speaker.send(order)
