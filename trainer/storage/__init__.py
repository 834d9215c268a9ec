"""Files on a disk or an object store: atomic writes, locks, leases and retries."""
