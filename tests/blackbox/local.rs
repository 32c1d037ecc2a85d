//! A fault of a file system, or a lack of handles, harms only the disks above it.
