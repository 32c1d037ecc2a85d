//! The logic of the router, free of system calls.
