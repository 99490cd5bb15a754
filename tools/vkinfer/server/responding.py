"""Running one job for as long as its client listens."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vkinfer.server.answer import Answer, Piece
from vkinfer.server.refusal import Refusal
from vkinfer.server.runner import Runner, Ticket
from vkinfer.server.writers import Json, Writer, event, to_json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(data: Json, status: int = 200) -> Response:
    return Response(to_json(data), status, _ADVICE.get(status), "application/json")


def refusal_response(refusal: Refusal) -> Response:
    return json_response(refusal.to_json(), refusal.status)


class JobResponse(Response):
    """Speaks ASGI itself: that costs little for each token, and notices a dropped connection while nothing is sent."""

    def __init__(self, runner: Runner, answer: Answer, writer: Writer, done: Callable[[], None]) -> None:
        super().__init__()
        self._runner, self._answer, self._writer, self._done = runner, answer, writer, done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            ticket = self._runner.submit(self._answer.order.job)
            watching = asyncio.ensure_future(self._cancel_when_gone(ticket, receive))
            try:
                if self._answer.order.stream:
                    await self._stream(ticket, send)
                else:
                    whole = await self._gather(ticket)
                    await json_response(self._writer.whole(whole))(scope, receive, send)
            finally:
                watching.cancel()
                self._runner.cancel(ticket)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)
        finally:
            self._done()

    async def _cancel_when_gone(self, ticket: Ticket, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._runner.cancel(ticket)

    async def _gather(self, ticket: Ticket) -> Piece:
        whole = Piece([], [])
        async for parts, drawn in self._answer.pieces(ticket):
            whole.parts.extend(parts)
            whole.drawn.extend(drawn)
        self._runner.cancel(ticket)  # past a stop string, the engine is still going
        return whole

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        answer, writer = self._answer, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": writer.opening().encode(), "more_body": True})
        last = ""
        try:
            async for piece in answer.pieces(ticket):
                if answer.finish:
                    self._runner.cancel(ticket)
                    last = writer.events(piece) + writer.closing()
                elif events := writer.events(piece):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        except Refusal as refusal:
            last = event(refusal.to_json())
        await send({"type": "http.response.body", "body": last.encode()})
