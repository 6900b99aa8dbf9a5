"""The library: an asyncio client, its blocking wrapper, and local clusters."""
