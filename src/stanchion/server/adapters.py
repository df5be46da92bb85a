"""Loading and unloading adapters while the server runs."""

import asyncio
from contextlib import ExitStack
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stanchion.api.body import convert, parse_json
from stanchion.server.bodies import check_headers, read_body
from stanchion.server.state import ServerState


class Unload(msgspec.Struct):
    lora_name: str


class Load(Unload):
    lora_path: str
    load_inplace: bool = False


B = TypeVar("B", bound=Unload)


def adapter_routes(state: ServerState) -> list[Route]:
    one_at_a_time = asyncio.Lock()  # reading an adapter takes a few times its size in memory

    async def read(request: Request, schema: type[B]) -> B:
        check_headers(request)
        with ExitStack() as memory:
            body = await read_body(request, state.bodies, None, memory)
            await state.loaded.wait()
            lane = state.service.lanes.for_body(len(body))
            return await lane.run(lambda: convert(parse_json(body), schema), None)

    async def load(request: Request) -> Response:
        body = await read(request, Load)
        model = state.service.model
        arguments = body.lora_name, body.lora_path, body.load_inplace, model.names
        async with one_at_a_time:
            await asyncio.to_thread(model.engine.adapters.load, *arguments)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(request: Request) -> Response:
        body = await read(request, Unload)
        state.service.engine.adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return [
        Route("/v1/load_lora_adapter", load, methods=["POST"]),
        Route("/v1/unload_lora_adapter", unload, methods=["POST"]),
    ]
