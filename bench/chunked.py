"""The scripted server's answers as real servers frame them: HTTP/1.1, chunked, with one chunk for each event."""

import re

from server import Handler, Reply

AFTER_AN_EVENT = re.compile(rb"(?<=\n\n)")
LAST_CHUNK = b"0\r\n\r\n"


class ChunkedHandler(Handler):
    protocol_version = "HTTP/1.1"


def chunks(pieces):
    """A piece stays one write, however many events it holds. Pauses pass through."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in AFTER_AN_EVENT.split(piece) if event)
        else:
            yield piece
    yield LAST_CHUNK


def chunked(reply):
    return Reply(chunks(reply.pieces), reply.status, {**reply.headers, "Transfer-Encoding": "chunked"}, reply.hold)
