"""Jobs and served models on a Ray cluster.

Ray knows the nodes, reserves their cores and memory, and keeps a `host` on each. The server asks Ray for a
place connect_to a `broker` process, and then talks to that host directly. It never imports Ray itself.
"""
