# The names that its manual and its examples show. tests/vllm/ loads the connector by its name.
kvrelay.testing: [Call, Cluster, Reply, default_model, wait_until]
kvrelay.testing.chaos: [run_chaos]
kvrelay.transfer: [BlockTable, BlockingReceiver, BlockingSender, Claim, Lease, Pool, Receipt, Receiver, Sender,
  Ticket, TransceiverConfig, TransferCancelled, TransferError, TransferTimeout, serve_rank]
