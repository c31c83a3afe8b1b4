"""All that lives in Redis. These names are enough to write a gateway of your own."""

from broker.attachment import Attachment
from broker.hold import Loss
from broker.lease import Lease, Quota, Timeouts
from broker.process import Broker, join
from broker.store import Store, open_store

__all__ = [
    "Attachment",
    "Broker",
    "Lease",
    "Loss",
    "Quota",
    "Store",
    "Timeouts",
    "join",
    "open_store",
]
