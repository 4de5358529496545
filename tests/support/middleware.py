"""For `--middleware`. It imports nothing of the tests', since a server loads it."""


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = "seen"
    return response
