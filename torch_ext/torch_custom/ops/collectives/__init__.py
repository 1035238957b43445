"""torch.distributed for custom tensors. Gloo carries the bytes, and the device does the arithmetic.

`c10d_ops` turns each call into a `Collective` (collective.py). The ranks first agree on it
(agreement.py), and then run it in chunks (exchanges.py) over a `Link` (link.py), in the order of its
queue (queues.py).
"""

from torch import distributed

IS_AVAILABLE = distributed.is_available() and distributed.is_gloo_available()
