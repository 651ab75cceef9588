"""The prefix cache. It deals in page numbers; whoever owns the tensors follows this protocol:

    cache = PrefixCache(pages=4096, page_size=16, policy=CachePolicy(ttl=300))
    with cache.acquire(prompt, tenant=tenant, reserve=max_new_tokens - 1) as lease:
        zero(lease.stale_pages)            # they hold another tenant's keys and values
        if lease.copy:
            copy_page(*lease.copy)         # the hit ends inside a page
        write(prompt[lease.cached :])      # position i lies in lease.pages[i // page_size]
        lease.publish(len(prompt))         # after every chunk, or once
        lease.extend(generated)
        lease.publish(len(prompt) + len(generated) - 1)    # the last token was never written
        usage = lease.finish(len(generated))

Leaving the block without `finish` frees the pages and counts nothing. The cache is not thread-safe.
"""

from .explicit import ExplicitPrefix
from .lease import Lease, PageCopy
from .misses import Miss, Reason
from .policy import Alert, CachePolicy
from .prefix_cache import PoolBusyError, PoolFullError, PrefixCache
from .prices import PRICES, Price
from .stats import Stats
from .usage import Usage

__all__ = [
    "PRICES",
    "Alert",
    "CachePolicy",
    "ExplicitPrefix",
    "Lease",
    "Miss",
    "PageCopy",
    "PoolBusyError",
    "PoolFullError",
    "PrefixCache",
    "Price",
    "Reason",
    "Stats",
    "Usage",
]
