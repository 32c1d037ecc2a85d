//! The front ends: vhost-user-blk and NBD.
