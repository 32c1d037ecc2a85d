//! The kit that every function is written with.
//!
//! A function handles the requests that the router has no lease for. It implements [`Function`]
//! in straight-line `async` code, and reaches the world only through its [`Context`]. There is
//! no runtime behind that: a [`Runner`] resumes each task when the ring brings its answer, on
//! one thread, in a fixed order, without allocating per request. So nothing can change between
//! two `await`s, and the same code runs in a sandboxed process and under the simulator.
//!
//! `docs/functions.md` builds one. What these pages show is kept from release to release, as source;
//! what they hide is vblk's own.

mod call;
mod context;
pub mod control;
mod delays;
mod durable;
mod own_pool;
#[doc(hidden)]
pub mod process;
mod rings;
mod runner;
pub mod store;
mod task;

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use call::{Call, Reply};
pub use context::Context;
#[doc(hidden)]
pub use context::Environment;
pub use control::{Geometry, Health, Offer, Start};
#[doc(hidden)]
pub use own_pool::OWN_BYTES;
pub use process::main;
#[doc(hidden)]
pub use runner::Runner;
pub use task::{Lock, Signal, Ticket, join, join_all};
#[doc(hidden)]
pub use vblk_ring::Delay;
pub use vblk_ring::{Extent, Leg, Legs, MAX_LEGS, Op, Outcome, Status};

/// The function may be killed at any instant. Its successor is opened anew, and gets every
/// call that was not answered.
#[allow(async_fn_in_trait, reason = "functions are single-threaded, so no future need be Send")]
pub trait Function: Sized + 'static {
    /// For a user's function, what the list of strings in `args` is read as.
    type Settings: DeserializeOwned;

    /// Whether a user's function gets the data of reads and writes, for [`Call::transform`].
    const CHANGES_DATA: bool = false;

    /// Whether it can open with any one of its children, as a mirror can.
    #[doc(hidden)]
    const NEEDS_ONE_CHILD: bool = false;

    /// Whether it has one child, and needs only its own writes to be durable when it opens. It
    /// leaves the last byte of its keep alone.
    #[doc(hidden)]
    const RELIES_ON_OWN_WRITES_ONLY: bool = false;

    /// Finds or makes the function's store. The children have been flushed, so whatever it
    /// reads from them is durable.
    async fn open(
        cx: Context,
        start: Start,
        settings: Self::Settings,
    ) -> anyhow::Result<(Self, Offer)>;

    /// Handles one call. Many run at once. The reply is sent before any other task runs.
    async fn serve(&self, call: &Call) -> Reply;

    /// Runs beside the calls for as long as it likes.
    async fn background(&self) {}

    /// Handles a request from the control socket, which has none for a user's function.
    async fn command(&self, method: &str, _params: Value) -> anyhow::Result<Value> {
        anyhow::bail!("it has no command {method}")
    }

    /// Takes on new exports, settings or sizes while calls and commands go on. `settings` are those
    /// of `update`. After an error it must serve on as it was.
    #[doc(hidden)]
    async fn update(
        &self,
        _settings: Option<Self::Settings>,
        _update: control::Update,
    ) -> anyhow::Result<control::Updated> {
        Ok(control::Updated::NeedsRestart)
    }

    /// Tidies up before an orderly exit. No promise may depend on it.
    async fn stop(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
