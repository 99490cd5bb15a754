"""The memory plan, the cache, prefill, decode and sampling: what `vkbackend.load` returns."""
