"""The messages between the engine and a worker: MessagePack, each behind its length."""

import struct

import msgspec

from stanchion.types.config import CacheShape, Device, WorkerConfig
from stanchion.types.step import Drawn, Step

LENGTH = struct.Struct("<Q")


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(Message):
    config: WorkerConfig


class Allocate(Message):
    cache: CacheShape


class Execute(Message):
    step: Step


class Loaded(Message):
    device: Device


class Allocated(Message):
    pass


class Executed(Message):
    results: list[Drawn]


class Failed(Message):
    """The command raised, and the worker lives."""

    reason: str


class Working(Message):
    """Not an answer: the command is slow, but it has made progress."""


class Lost(Message):
    """Not an answer: none will come, and the whole group must be replaced."""

    reason: str


Command = Load | Allocate | Execute
Answer = Loaded | Allocated | Executed | Failed
Report = Answer | Working | Lost

encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def frame(message: Message) -> bytes:
    body = encode(message)
    return LENGTH.pack(len(body)) + body
