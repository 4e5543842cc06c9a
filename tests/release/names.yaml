# The names that its manual and its scripts show. tests/vllm/ loads the connector by its name.
kvrelay: [__version__]
kvrelay.cli: [main]
kvrelay.core.config: [load_config]
kvrelay.core.errors: [ConfigError]
kvrelay.testing: [Call, Cluster, Reply, Server, default_model, wait_until]
kvrelay.testing.chaos: [run_chaos]
kvrelay.transfer: [BlockTable, BlockingReceiver, BlockingSender, Claim, Lease, Pool, Receipt, Receiver, Sender,
  Ticket, TransceiverConfig, TransferCancelled, TransferError, TransferTimeout, serve_rank]
