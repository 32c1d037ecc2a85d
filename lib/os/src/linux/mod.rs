//! The Linux side.

mod poll;

pub use poll::{Doorbell, Interest, Poller, Ready};
