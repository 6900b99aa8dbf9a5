"""The library: an asyncio client with its handles, and the blocking API around it."""
