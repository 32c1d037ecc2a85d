//! A host with thousands of disks.

fn main() {}
