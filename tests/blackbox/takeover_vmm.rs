//! vhost-user and vfio-user connections outlive the router.
