"""The connector in a worker: it moves KV between the engine's pages and the store."""
