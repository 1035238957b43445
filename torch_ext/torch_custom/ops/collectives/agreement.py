"""Before any data moves, the ranks compare what they were asked to do.

Every rank reaches the same verdict, so after a mismatch they are still in step.
"""

import hashlib
import struct
from collections.abc import Mapping

from torch_custom._device.memory import host_bytes
from torch_custom.ops.collectives.link import Link, host_buffer, message_of, tags_of

_TEXT_BYTES = 200
# Whether the rank refuses, its balance, the call's digest and text, and the text of what it sends.
_TERMS = struct.Struct(f"<?2Q{_TEXT_BYTES}s{_TEXT_BYTES}s")
_OFFER = struct.Struct(f"<Q{_TEXT_BYTES}s")


class Mismatch(RuntimeError):
    """The ranks' arguments do not fit together. Nothing was written, and the group still works."""


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")


def agree(
    link: Link, call: str, sent: Mapping[int, str], expected: Mapping[int, str], refused: bool
) -> None:
    """Raise Mismatch unless all make this call, and each is sent what it expects.

    A rank that has refused its own arguments passes the reason as `call`.
    """
    # What is sent counts for, and what is expected against: if all match, the balances sum to zero.
    balance = sum(_digest(link.rank, peer, text) for peer, text in sent.items())
    balance -= sum(_digest(peer, link.rank, text) for peer, text in expected.items())
    own = (refused, balance % 2**64, _digest(call), call.encode())
    buffers = {peer: host_buffer(_TERMS.size) for peer in sorted(link.peers)}
    posted = [link.receive(buffer, peer) for peer, buffer in buffers.items()]
    for peer in link.peers:
        terms = _TERMS.pack(*own, sent.get(peer, "nothing").encode())
        posted.append(link.send(message_of(terms), peer))
    link.wait(*posted)
    if refused:
        return

    others = {peer: _TERMS.unpack(host_bytes(buffer)) for peer, buffer in buffers.items()}
    for peer, (has_refused, _, digest, text, _) in others.items():
        if has_refused:
            raise Mismatch(f"{call} failed on rank {peer} of the group. {_text(text)}")
        if digest != own[2]:
            raise Mismatch(
                f"The ranks' calls do not match: rank {link.rank} called {call}, "
                f"and rank {peer} called {_text(text)}."
            )
    if (balance + sum(other[1] for other in others.values())) % 2**64 == 0:
        return
    for peer, (*_, signature) in others.items():
        wanted = expected.get(peer, "nothing")
        if _text(signature) != wanted[:_TEXT_BYTES]:
            raise _tensor_mismatch(call, peer, _text(signature), link.rank, wanted)
    raise Mismatch(f"The tensors of {call} do not match on another rank, whose error says how.")


def _tensor_mismatch(call: str, sender: int, sent: str, receiver: int, expected: str) -> Mismatch:
    return Mismatch(
        f"The tensors of {call} do not match: rank {sender} sends {sent}, "
        f"and rank {receiver} expects {expected}."
    )


def offer(link: Link, peer: int, user_tag: int, sent: str) -> None:
    """The sender's side of a send. Returns once the receiver has accepted."""
    offer_tag, answer_tag, _ = tags_of(user_tag)
    buffer, terms = host_buffer(_OFFER.size), message_of(_OFFER.pack(_digest(sent), sent.encode()))
    link.wait_for_peer(link.receive(buffer, peer, answer_tag), link.send(terms, peer, offer_tag))
    digest, expected = _OFFER.unpack(host_bytes(buffer))
    if digest != _digest(sent):
        raise _tensor_mismatch("send", link.rank, sent, peer, _text(expected))


def accept(link: Link, peer: int | None, user_tag: int, expected: str) -> int:
    """The receiver's side. Returns the sender's rank."""
    offer_tag, answer_tag, _ = tags_of(user_tag)
    buffer = host_buffer(_OFFER.size)
    link.wait_for_peer(arrival := link.receive(buffer, peer, offer_tag))
    sender = arrival._source_rank() if peer is None else peer
    answer = message_of(_OFFER.pack(_digest(expected), expected.encode()))
    link.wait(link.send(answer, sender, answer_tag))
    digest, sent = _OFFER.unpack(host_bytes(buffer))
    if digest != _digest(expected):
        raise _tensor_mismatch("recv", sender, _text(sent), link.rank, expected)
    return sender
