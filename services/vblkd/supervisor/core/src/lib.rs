//! The supervisor's decisions.
