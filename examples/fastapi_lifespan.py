"""FastAPI with a client of its own: `SOURCES="rtr://cache:3323" uvicorn fastapi_lifespan:app`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request

from rpki_supervisor import Client, ClientConfig, DataUnavailableError, InvalidInputError


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with Client(ClientConfig.of(*os.environ["SOURCES"].split())) as rpki:
        await rpki.wait_ready(timeout=30)
        yield {"rpki": rpki}


app = FastAPI(lifespan=lifespan)


@app.get("/route")
async def route(request: Request, prefix: str, origin: str) -> dict[str, str]:
    try:
        return {"state": request.state.rpki.validate(prefix, origin).value}
    except InvalidInputError as error:
        raise HTTPException(400, str(error)) from None
    except DataUnavailableError as error:
        raise HTTPException(503, str(error)) from None
