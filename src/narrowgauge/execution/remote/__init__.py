"""Running models on another machine, over SSH. `importer`, `supervisor` and `agent` run there."""
