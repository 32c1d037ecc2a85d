//! The snapshot function: a thin pool of volumes.
