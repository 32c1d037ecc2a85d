//! Holds clients' connections while the router is replaced.
