"""`shardkit serve`, through real processes and the `openai` client."""
