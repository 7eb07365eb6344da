"""The Python side of Keelway: the RPC client, and rpc.py's command line."""
