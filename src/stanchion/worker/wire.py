"""The messages between the engine and a worker: MessagePack, each behind its length."""

import struct
from array import array

import msgspec

from stanchion.types.cache import CacheShape
from stanchion.types.moves import Moves
from stanchion.types.speculation import Speculation
from stanchion.types.step import Drawn, Insert, LateMasks, Leeway, PageIds, Sampler
from stanchion.types.transfer import Receipt, Transfer
from stanchion.types.worker import Device, WorkerConfig

LENGTH = struct.Struct("<Q")


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(Message):
    config: WorkerConfig


class Allocate(Message):
    cache: CacheShape


class SentSpan(msgspec.Struct, array_like=True, gc=False):
    """A Span, less the pages of its first table that the worker has for its seat.

    Its sequences are tuples, since an empty one need not be made.
    """

    start: int
    tokens: list[int]
    kept_pages: int
    added_pages: bytes  # int32
    other_tables: tuple[PageIds, ...]
    scored: int
    joined: tuple[tuple[int, int], ...]
    coordinates: bytes
    inserts: tuple[Insert, ...]
    adapter: int
    guesses: int
    next_token: int
    least_chance: float
    seat: int
    leeway: Leeway | None


class SentContext(msgspec.Struct, array_like=True, gc=False):
    tokens: bytes  # int32
    lookup: Speculation | None


class SentDraw(msgspec.Struct, array_like=True, gc=False):
    """A Draw, with no sampler if it is that of the last in its seat."""

    seat: int
    sampler: Sampler | None
    position: int
    target: int
    top_logprobs: int
    history: bytes
    mask: bytes
    awaits_mask: bool
    context: SentContext | bytes | int | None  # a new one, or what its seat's has gained


class Execute(Message):
    """A step, as `deltas` writes it."""

    spans: list[SentSpan]
    draws: list[SentDraw]
    moves: Moves


class Mask(Message):
    """Has no answer of its own. Any other command in its place stands for no masks."""

    masks: LateMasks


class Copy(Message):
    transfer: Transfer


class Loaded(Message):
    device: Device


class Allocated(Message):
    pass


class Executed(Message):
    results: list[Drawn]


class Copied(Message):
    receipt: Receipt


class Failed(Message):
    """The command raised, and the worker lives."""

    reason: str


class Working(Message):
    """Not an answer: the command is slow, but it has made progress."""


class Lost(Message):
    """Not an answer: none will come, and the whole group must be replaced."""

    reason: str


Command = Load | Allocate | Execute | Mask | Copy
Answer = Loaded | Allocated | Executed | Copied | Failed
Report = Answer | Working | Lost

# Page tables cross as raw int32.
encode = msgspec.msgpack.Encoder(enc_hook=memoryview).encode
decode_command = msgspec.msgpack.Decoder(Command, dec_hook=lambda _, raw: array("i", raw)).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def frame(message: Message) -> bytes:
    body = encode(message)
    return LENGTH.pack(len(body)) + body
