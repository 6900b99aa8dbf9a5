"""The HTTP side of the port. It is imported with the first request, as aiohttp is slow to load."""
