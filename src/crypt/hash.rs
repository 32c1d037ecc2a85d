//! The process that hashes a key file for the supervisor, which wants to know whether that still
//! opens its node. `vblkd`'s `supervisor/key/files.rs` has the other side.

use anyhow::Context as _;
use vblk_crypt::keys::{Listing, Proof};
use vblk_function::process::read_secret;
use vblk_os::process::{self, secret};
use vblk_os::sandbox::{self, Policy};

pub fn hash(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    secret::lock_heap();
    secret::lock_stack();
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (listing, mut handles) = link.receive::<Option<Listing>>()?;
    // A file that is too long opens nothing, and neither does an empty one in its place.
    let file = handles.pop().context("a handle is missing")?;
    let passphrase = read_secret(file.into()).unwrap_or_default();
    sandbox::filter(Policy::Crypt).context("the sandbox could not be set up")?;

    link.send(&listing.as_ref().map_or(0, Listing::memory), &[])?;
    let plain = listing.is_none().then(|| Proof::of_a_plain_key(&passphrase));
    let slots = listing.iter().flat_map(|listing| listing.proofs(&passphrase));
    let mut proofs = plain.into_iter().chain(slots).flatten();
    // The supervisor kills this process when it has heard enough.
    while link.receive::<()>().is_ok() {
        link.send(&proofs.next(), &[])?;
    }
    Ok(())
}
