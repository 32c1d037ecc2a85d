//! NBD and NVMe/TCP connections outlive the router.
