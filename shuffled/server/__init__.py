"""The daemon: one port, behind which a node, a registry or both answer."""
