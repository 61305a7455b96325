"""What decides an engine's KV: its weights and config, and each request's adapter, salt, extra key and media.

SGLang's own keys name no model and glue an adapter's id to a client's text, so none of them is used.
"""
