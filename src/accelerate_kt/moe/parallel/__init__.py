"""Expert parallelism: sharding experts between ranks, and dispatching tokens to them."""
