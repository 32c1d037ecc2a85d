//! Disks that are made, changed and deleted by command.
