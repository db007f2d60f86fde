"""The OpenAI-compatible server.

    client ──HTTP──► server process ──socket──► rank 0 ──broadcast──► the other ranks

The server process validates requests, formats replies and restarts the ranks. It imports neither
torch nor transformers. Rank 0 tokenizes and detokenizes. The ranks' code is in `worker/`.
"""
