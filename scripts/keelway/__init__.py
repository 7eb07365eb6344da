"""The Python side of Keelway: the RPC client, and the command lines of rpc.py and keelway.py."""
