"""What every transport promises."""

import random
import threading

import pytest

from tunery.storage import location
from tunery.transport.connection import MAX_FRAME_BYTES, Unreachable

from support.connections import Ear, Mailbox, Memory, Tcp
from support.project import wait_until

every = pytest.mark.parametrize("kind", [Memory, Tcp, Mailbox])
between_machines = pytest.mark.parametrize("kind", [Tcp, Mailbox])


@pytest.fixture
def patience():
    return 60


@pytest.fixture
def transport(kind, patience, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(location, "PAUSES", ())
    transport = kind(tmp_path, patience)
    yield transport
    transport.close()
    assert not [each for each in caplog.get_records("call") if each.exc_info[0] is not KeyError]


def frames(count, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(draw.choice([0, 1, 50, 5000])) for _ in range(count)]


@every
def test_frames_arrive_once_and_in_order_both_ways(transport):
    near, far = transport.connect()
    up, down = [*frames(300, 1), bytes(5_000_000), b"end"], frames(300, 2)
    for frame in up:
        near.send(frame)
    for frame in down:
        far.send(frame)
    assert transport.controller.wait_for(far, len(up) + 1)[1:] == up
    assert transport.host.wait_for(near, len(down)) == down
    wait_until(lambda: near.backlog < 100_000 and far.backlog < 100_000)


@every
def test_lines_are_kept_apart_and_any_thread_may_send(transport):
    pairs = [transport.connect() for _ in range(3)]

    def send(thread):
        for number in range(100):
            for index, (_, far) in enumerate(pairs):
                far.send(bytes([index, thread, number]))

    for thread in range(4):
        threading.Thread(target=send, args=(thread,)).start()
    for index, (near, _) in enumerate(pairs):
        heard = transport.host.wait_for(near, 400)
        expected = [bytes([index, thread, number]) for thread in range(4) for number in range(100)]
        assert sorted(heard, key=lambda frame: frame[1]) == expected


@every
@pytest.mark.parametrize("by_host", [True, False])
def test_closing_delivers_what_was_sent_and_tells_only_the_other_end(transport, by_host):
    ends = list(zip(transport.connect(), (transport.host, transport.controller), strict=True))
    (closer, own_ear), (other, ear) = ends if by_host else reversed(ends)
    for frame in (sent := frames(50)):
        closer.send(frame)
    closer.close()
    closer.send(b"too late")
    closer.close()
    assert "closed" in ear.cause(other)
    other.send(b"to nobody")
    transport.close()
    assert ear.frames[other][by_host:] == sent
    assert not own_ear.causes


@every
def test_a_closed_dialer_has_delivered_and_an_unheard_line_is_never_reported(transport):
    near, far = transport.connect()
    transport.dialers[0].connect(transport.host)
    near.send(b"bye")
    transport.dialers[0].close()
    transport.controller.cause(far)
    transport.close()
    assert transport.controller.frames[far][1:] == [b"bye"]
    assert list(transport.controller.causes) == [far]


@every
def test_a_frame_that_is_too_large_is_refused(transport):
    near, _ = transport.connect()
    with pytest.raises(ValueError, match="over 64,000,000"):
        near.send(bytes(MAX_FRAME_BYTES + 1))


@every
def test_a_receiver_that_raises_loses_only_that_line(transport):
    (near, far), (other_near, other_far) = transport.connect(), transport.connect()
    transport.controller.on_frame = lambda line, frame: Ear.on_frame(
        transport.controller, line, {b"fine": frame}[frame]
    )
    near.send(b"nonsense")
    assert "could not be handled" in transport.controller.cause(far)
    assert transport.host.cause(near)
    other_near.send(b"fine")
    assert transport.controller.wait_for(other_far, 2)[1] == b"fine"


@between_machines
def test_a_closed_door_has_delivered_and_answers_no_more(transport):
    near, far = transport.connect()
    far.send(b"dismissed")
    transport.listener.close()
    assert transport.host.frames[near] == [b"dismissed"]
    assert transport.host.cause(near)
    with pytest.raises(Unreachable, match="no controller"):
        transport.dialers[0].connect(transport.host)


@between_machines
def test_links_that_are_cut_and_restored_lose_and_repeat_nothing(transport):
    near, far = transport.connect()
    sent = frames(240)
    for number, frame in enumerate(sent):
        if number % 60 == 20:
            transport.cut()
        near.send(frame)
        far.send(frame)
        if number % 60 == 40:
            assert near.backlog >= sum(map(len, sent[number - 19 : number]))
            transport.wait_for_harm()
            transport.restore()
            transport.host.wait_for(near, number - 10)
    assert transport.controller.wait_for(far, 241)[1:] == sent
    assert transport.host.wait_for(near, 240) == sent
    assert transport.host.causes == transport.controller.causes == {}


@between_machines
@pytest.mark.parametrize("patience", [1.0])
def test_a_silent_line_is_lost_at_both_ends_but_an_idle_one_is_not(transport):
    idle_ear, dialer = Ear(), transport.direct_connector()
    transport.dialers.append(dialer)
    idle = dialer.connect(idle_ear)
    near, far = transport.connect()
    transport.cut()
    assert transport.host.cause(near) == transport.controller.cause(far) == "it fell silent"
    transport.restore()
    idle.send(b"still here")
    transport.controller.line_that_said(b"still here").send(b"so am I")
    assert idle_ear.wait_for(idle, 1) == [b"so am I"]
    assert transport.connect()[1] is not far
